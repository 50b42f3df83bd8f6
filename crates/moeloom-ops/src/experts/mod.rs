//! Experts: their weights, and the forward and backward passes through them.

mod backward;
mod forward;
mod gate_up;

pub use backward::{ExpertsGradients, ExpertsRequest, ExpertsTape, SlotGradients};
pub(crate) use forward::RoutedScratch;
use moeloom_core::{DType, Device, Error, Result, Tensor, Weights};
use moeloom_kernels::{
    activation::{Activation, Units},
    packing::Packing,
    routing::check_limits,
};

use self::gate_up::GateUp;
use crate::{
    RoutingPlan, check,
    layout::{contiguous, dense_weights, relay_plain},
};

/// A stack of experts, each computing `down · (silu(gate · x) ⊙ up · x)`. Cheap to clone.
///
/// It shares the weights that it is given and never repacks them, so updates in place take effect.
/// Transposed views are read in place too. Biases and other activations are options, and
/// [`from_weights`](Self::from_weights) takes quantised weights.
///
/// ```
/// use moeloom_ops::{Device, RoutingOptions, SwiGluExperts, Tensor};
///
/// let device = Device::auto();
/// let matrices = |values: &[f32]| Tensor::from_slice(values, &[2, 1, 1], &device);
/// let (gate, up, down) = (matrices(&[0., 20.])?, matrices(&[1., 2.])?, matrices(&[1., 3.])?);
/// let experts = SwiGluExperts::new(gate, up, down)?;
///
/// let tokens = Tensor::from_slice(&[1f32], &[1, 1], &device)?;
/// let logits = Tensor::from_slice(&[0f32, 1.], &[1, 2], &device)?;
/// let output = experts.forward(&tokens, &logits, RoutingOptions { top_k: 1, renormalize: true })?;
/// assert!((output.to_vec::<f32>()?[0] - 120.).abs() < 1e-3);
/// # Ok::<(), moeloom_ops::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SwiGluExperts {
    gate_up: GateUp,
    down: Weights,
    dtype: DType,
    activation: Activation,
    gate_up_bias: Option<Tensor>,
    down_bias: Option<Tensor>,
}

impl SwiGluExperts {
    /// Experts from `gate [E,I,H]`, `up [E,I,H]` and `down [E,H,I]`.
    pub fn new(gate: Tensor, up: Tensor, down: Tensor) -> Result<Self> {
        let dtype = check::float::<3>("gate", &gate).map(|_| gate.dtype())?;
        Self::from_weights(gate, up, down, dtype)
    }

    /// Like [`new`](Self::new), for tokens of `dtype` and weights that each have it or are quantised.
    ///
    /// Quantised weights stay in their stored form, and are frozen in a backward pass. On the CPU,
    /// integer formats round 16-bit activations to 8 bits.
    ///
    /// ```
    /// use moeloom_ops::{DType, Device, Quantization, QuantizedTensor, SwiGluExperts, Tensor};
    ///
    /// let zeros = |format: Quantization, rows, width| {
    ///     let blocks = Tensor::zeros(&[4, rows, format.row_bytes(width)?], DType::U8, &Device::cpu())?;
    ///     QuantizedTensor::from_blocks(format, blocks)
    /// };
    /// let (gate, up) = (zeros(Quantization::Q4K, 256, 512)?, zeros(Quantization::Q4K, 256, 512)?);
    /// let down = zeros(Quantization::Q6K, 512, 256)?;
    /// let experts = SwiGluExperts::from_weights(gate, up, down, DType::BF16)?;
    /// assert_eq!((experts.hidden(), experts.intermediate()), (512, 256));
    /// # Ok::<(), moeloom_ops::Error>(())
    /// ```
    pub fn from_weights(
        gate: impl Into<Weights>,
        up: impl Into<Weights>,
        down: impl Into<Weights>,
        dtype: DType,
    ) -> Result<Self> {
        let (gate, up): (Weights, Weights) = (gate.into(), up.into());
        let shape = shape_of("gate", &gate, dtype)?;
        check::weights("up", up.as_ref(), gate.device(), dtype, &shape)?;
        Self::join(GateUp::Separate(gate, up), shape, down.into(), dtype)
    }

    /// Experts from `gate_up [E,2I,H]`, gate rows first, and `down [E,H,I]`.
    pub fn from_fused(gate_up: Tensor, down: Tensor) -> Result<Self> {
        let dtype = check::float::<3>("gate_up", &gate_up).map(|_| gate_up.dtype())?;
        Self::from_fused_weights(gate_up, down, dtype)
    }

    /// Like [`from_fused`](Self::from_fused), with the weights and `dtype` of
    /// [`from_weights`](Self::from_weights).
    pub fn from_fused_weights(
        gate_up: impl Into<Weights>,
        down: impl Into<Weights>,
        dtype: DType,
    ) -> Result<Self> {
        let gate_up = gate_up.into();
        let shape = shape_of_half(&gate_up, dtype)?;
        Self::join(GateUp::Fused(gate_up), shape, down.into(), dtype)
    }

    /// Like [`from_fused`](Self::from_fused), with gate rows at the even places and up rows at the odd.
    ///
    /// ```
    /// use moeloom_ops::{Activation, DType, Device, SwiGluExperts, Tensor};
    ///
    /// // gpt-oss's experts, which store both matrices transposed.
    /// let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::BF16, &Device::auto());
    /// let (gate_up, down) = (zeros(&[4, 64, 2 * 32])?, zeros(&[4, 32, 64])?);
    /// let experts = SwiGluExperts::from_interleaved(gate_up.transpose(1, 2)?, down.transpose(1, 2)?)?
    ///     .with_activation(Activation::ClampedSwiGlu { alpha: 1.702, limit: 7.0 })?
    ///     .with_biases(Some(zeros(&[4, 2 * 32])?), Some(zeros(&[4, 64])?))?;
    /// assert_eq!((experts.hidden(), experts.intermediate()), (64, 32));
    /// # Ok::<(), moeloom_ops::Error>(())
    /// ```
    pub fn from_interleaved(gate_up: Tensor, down: Tensor) -> Result<Self> {
        let dtype = check::float::<3>("gate_up", &gate_up).map(|_| gate_up.dtype())?;
        let gate_up = gate_up.into();
        let shape = shape_of_half(&gate_up, dtype)?;
        Self::join(GateUp::Interleaved(gate_up), shape, down.into(), dtype)
    }

    /// Experts with no gate, `down · max(up · x, 0)²`, from `up [E,I,H]` and `down [E,H,I]`.
    ///
    /// Wherever gated experts have `gate_up` or 2I, these have `up` or I.
    pub fn ungated(up: Tensor, down: Tensor) -> Result<Self> {
        let (shape, dtype) = (check::float("up", &up)?, up.dtype());
        let experts = Self::join(GateUp::Ungated(up.into()), shape, down.into(), dtype)?;
        Ok(Self { activation: Activation::ReluSquared, ..experts })
    }

    fn join(
        gate_up: GateUp,
        [experts, intermediate, hidden]: [usize; 3],
        down: Weights,
        dtype: DType,
    ) -> Result<Self> {
        check_limits(experts, 1)?;
        check::weights(
            "down",
            down.as_ref(),
            gate_up.parts().0.device(),
            dtype,
            &[experts, hidden, intermediate],
        )?;
        Ok(Self {
            gate_up,
            down,
            dtype,
            activation: Activation::SwiGlu,
            gate_up_bias: None,
            down_bias: None,
        })
    }

    /// The same experts with another activation, which must be gated if they have a gate.
    pub fn with_activation(self, activation: Activation) -> Result<Self> {
        let refuse =
            |expected| Err(Error::invalid("activation", expected, format!("{activation:?}")));
        match activation {
            Activation::ClampedSwiGlu { alpha, limit } if !(alpha.is_finite() && limit > 0.0) => {
                refuse("one with a finite alpha and a positive limit")
            }
            _ if activation.is_gated() == self.activation.is_gated() => {
                Ok(Self { activation, ..self })
            }
            _ if activation.is_gated() => refuse("one with no gate, as the experts have none"),
            _ => refuse("a gated one, as the experts have a gate"),
        }
    }

    /// The same experts with biases: `gate_up [E,2I]`, in the order of its rows, and `down [E,H]`.
    pub fn with_biases(self, gate_up: Option<Tensor>, down: Option<Tensor>) -> Result<Self> {
        let biases =
            [("gate_up_bias", &gate_up, self.pre_width()), ("down_bias", &down, self.hidden())];
        for (name, bias, width) in biases {
            let check = |bias| self.check_matrix(name, bias, [self.count(), width]);
            bias.as_ref().map(check).transpose()?;
        }
        Ok(Self { gate_up_bias: gate_up, down_bias: down, ..self })
    }

    /// `[E,H,I]`.
    pub fn down(&self) -> &Weights {
        &self.down
    }

    /// E.
    pub fn count(&self) -> usize {
        self.down.shape()[0]
    }

    /// I.
    pub fn intermediate(&self) -> usize {
        self.down.shape()[2]
    }

    /// H.
    pub fn hidden(&self) -> usize {
        self.down.shape()[1]
    }

    /// The dtype of tokens, outputs and any weights that are not quantised.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        self.down.device()
    }

    /// The width of the pre-activations.
    fn pre_width(&self) -> usize {
        self.intermediate() * (1 + usize::from(self.activation.is_gated()))
    }

    /// Whether the activation runs in the products' epilogues, and not as a pass of its own.
    fn is_plain_swiglu(&self) -> bool {
        self.activation == Activation::SwiGlu
            && self.gate_up.has_halves()
            && self.gate_up_bias.is_none()
            && self.down_bias.is_none()
    }

    /// `gate` and `up`, if these experts are plain SwiGLU.
    fn swiglu_halves(&self) -> Result<Option<[Weights; 2]>> {
        if self.is_plain_swiglu() { self.gate_up.halves() } else { Ok(None) }
    }

    fn units<'a>(&self, packing: &'a Packing, pre_activations: &'a Tensor) -> Units<'a> {
        let interleaved = matches!(self.gate_up, GateUp::Interleaved(_));
        Units { packing, activation: self.activation, interleaved, pre_activations }
    }

    /// The same experts in a layout that kernels read, copying only the tensors that need it.
    fn readable(&self) -> Result<Self> {
        Ok(Self {
            gate_up: self.gate_up.readable()?,
            down: relay_plain(self.down.as_ref(), dense_weights)?,
            dtype: self.dtype,
            activation: self.activation,
            gate_up_bias: self.gate_up_bias.as_ref().map(contiguous).transpose()?,
            down_bias: self.down_bias.as_ref().map(contiguous).transpose()?,
        })
    }

    /// Returns T.
    pub(crate) fn check_tokens(&self, tokens: &Tensor) -> Result<usize> {
        let [count, _] = tokens.dims("tokens")?;
        self.check_matrix("tokens", tokens, [count, self.hidden()]).map(|()| count)
    }

    /// Has this shape, and the experts' device and dtype.
    pub(crate) fn check_matrix(
        &self,
        name: &'static str,
        matrix: &Tensor,
        shape: [usize; 2],
    ) -> Result<()> {
        check::exactly(name, matrix, self.device(), self.dtype, &shape)
    }

    fn check_plan(&self, tokens: &Tensor, plan: &RoutingPlan) -> Result<()> {
        self.check_matrix("tokens", tokens, [plan.tokens(), self.hidden()])?;
        check::on_device("plan", plan.expert_indices(), self.device())?;
        self.check_count("plan", plan.experts())
    }

    pub(crate) fn check_count(&self, name: &'static str, experts: usize) -> Result<()> {
        if experts == self.count() {
            return Ok(());
        }
        let expected = format!("one for {}", self.count());
        Err(Error::invalid(name, expected, format!("for {experts} experts")))
    }
}

/// The extents of weights that are either quantised or of the floating-point `dtype`.
fn shape_of(name: &'static str, weights: &Weights, dtype: DType) -> Result<[usize; 3]> {
    let (shape, dtype) = (weights.as_ref().dims(name)?, check::float_dtype(dtype)?);
    check::weights(name, weights.as_ref(), weights.device(), dtype, &shape).map(|()| shape)
}

/// `[E,I,H]`, from `gate_up [E,2I,H]`.
fn shape_of_half(gate_up: &Weights, dtype: DType) -> Result<[usize; 3]> {
    let [experts, both, hidden] = shape_of("gate_up", gate_up, dtype)?;
    if !both.is_multiple_of(2) {
        return Err(Error::shape("gate_up", "[E, 2I, H]", gate_up.shape()));
    }
    Ok([experts, both / 2, hidden])
}
