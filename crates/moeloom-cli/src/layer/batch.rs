//! The tokens that go in, and the file of results that comes out.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use moeloom_models::{TensorFile, write_tensors};
use moeloom_ops::{DType, Device, Error, Tensor, cast, contiguous};

use super::Results;
use crate::{random::Random, shape::LayerShape};

const HIDDEN: &str = "hidden";
const GRAD_OUTPUT: &str = "grad_output";

/// Tokens `[T,H]`, and the gradient of the output if there is to be a backward pass.
pub(super) struct Batch {
    pub hidden: Tensor,
    pub grad_output: Option<Tensor>,
    /// The dimensions that the file had in place of T, such as batch and sequence.
    leading: Vec<usize>,
}

impl Batch {
    pub(super) fn seeded(
        tokens: usize,
        shape: LayerShape,
        dtype: DType,
        random: &mut Random,
    ) -> Result<Self> {
        Error::check_limit(
            "tokens × top_k",
            tokens as u128 * shape.top_k as u128,
            u32::MAX as usize,
        )?;
        let mut next = || random.normal(&[tokens, shape.hidden], dtype, 1.0);
        Ok(Self { hidden: next()?, grad_output: Some(next()?), leading: vec![tokens] })
    }

    pub(super) fn read(path: &Path, dtype: DType) -> Result<Self> {
        let file = TensorFile::open(path)?;
        Self::from_file(&file, dtype).with_context(|| path.display().to_string())
    }

    fn from_file(file: &TensorFile, dtype: DType) -> Result<Self> {
        let mut others = file.names();
        others.retain(|name| name != HIDDEN && name != GRAD_OUTPUT);
        let listed =
            others.iter().take(8).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        match (file.contains(HIDDEN), others.is_empty()) {
            (false, true) => bail!("there is no tensor `{HIDDEN}`"),
            (false, false) => bail!("there is no tensor `{HIDDEN}`, but there is {listed}"),
            // A misspelt gradient would otherwise skip the backward pass in silence.
            (true, false) => eprintln!(
                "warning: the input's {listed} is neither `{HIDDEN}` nor `{GRAD_OUTPUT}`, and is ignored"
            ),
            (true, true) => {}
        }
        let shape = file.tensor(HIDDEN)?.shape().clone();
        let Some((&width, leading)) = shape.split_last() else {
            bail!("`{HIDDEN}` is a scalar, expected [T,H]")
        };
        let tokens = leading.iter().fold(1, |tokens: usize, &extent| tokens.saturating_mul(extent));
        let matrix = |name: &str| {
            let tensor = file.float_tensor(name)?;
            ensure!(
                *tensor.shape() == shape,
                "`{name}` has shape {}, but `{HIDDEN}` has {shape}",
                tensor.shape()
            );
            let tensor = cast(&tensor, dtype)?.reshape(&[tokens, width])?;
            if let Some(index) = tensor.to_f32()?.iter().position(|value| !value.is_finite()) {
                bail!(
                    "`{name}` is not finite in {dtype} at token {}, channel {}",
                    index / width,
                    index % width
                );
            }
            Ok(tensor)
        };
        let grad_output = file.contains(GRAD_OUTPUT).then(|| matrix(GRAD_OUTPUT));
        Ok(Self {
            hidden: matrix(HIDDEN)?,
            grad_output: grad_output.transpose()?,
            leading: leading.into(),
        })
    }

    pub(super) fn tokens(&self) -> usize {
        self.hidden.shape()[0]
    }

    pub(super) fn check_width(&self, expected: usize) -> Result<()> {
        let width = self.hidden.shape()[1];
        let shape = self.shape_with(width);
        ensure!(
            width == expected,
            "`{HIDDEN}` has shape {shape:?}, but the layer takes [T, {expected}]"
        );
        Ok(())
    }

    pub(super) fn to_device(&self, device: &Device) -> Result<Self> {
        let grad_output =
            self.grad_output.as_ref().map(|grad| grad.to_device(device)).transpose()?;
        Ok(Self {
            hidden: self.hidden.to_device(device)?,
            grad_output,
            leading: self.leading.clone(),
        })
    }

    pub(super) fn write_results(&self, path: &Path, results: &Results) -> Result<()> {
        let by_token =
            |tensor: &Tensor| contiguous(tensor)?.reshape(&self.shape_with(tensor.shape()[1]));
        // Every framework indexes with i64, and not all have u32.
        let ids: Vec<i64> = results.ids.to_vec::<u32>()?.into_iter().map(i64::from).collect();
        let mut tensors = vec![
            ("output", by_token(&results.output)?),
            (
                "expert_ids",
                by_token(&Tensor::from_slice(&ids, results.ids.shape(), &Device::cpu())?)?,
            ),
            ("expert_weights", by_token(&results.weights)?),
        ];
        if let Some(gradients) = &results.gradients {
            tensors.extend([
                ("grad_hidden", by_token(&gradients.tokens)?),
                ("grad_router", gradients.router.clone()),
            ]);
            if let Some((gate_up, down)) = gradients.experts.clone() {
                tensors.extend([("grad_gate_up", gate_up), ("grad_down", down)]);
            }
        }
        Ok(write_tensors(path, tensors.iter().map(|(name, tensor)| (*name, tensor)))?)
    }

    fn shape_with(&self, width: usize) -> Vec<usize> {
        [&self.leading[..], &[width]].concat()
    }
}
