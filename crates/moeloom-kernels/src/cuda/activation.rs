//! Launches the kernels of `activation/`.

use moeloom_core::{
    DType, Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads};
use crate::{
    activation::{self, ActivateBackward, Activation, BiasGradient},
    packing::Packing,
};

static ACTIVATE: Image = image!("activation/activate");
static BIAS: Image = image!("activation/bias");

const THREADS: usize = 128;

/// The instance of `kernel` for these matrices, and the elements in its vectors.
fn instance(kernel: &str, dtype: DType, matrices: &[Option<&Tensor>]) -> (String, usize) {
    let vector = 16 / dtype.size();
    let is_aligned = |matrix: &&Tensor| {
        matrix.address().is_multiple_of(16)
            && (matrix.shape()[1] | matrix.strides()[0]).is_multiple_of(vector)
    };
    if matrices.iter().flatten().all(is_aligned) {
        (format!("{kernel}_aligned_{dtype}"), vector)
    } else {
        (format!("{kernel}_unaligned_{dtype}"), 1)
    }
}

#[repr(C)]
struct Units {
    pre_activations: u64,
    activations: u64,
    row_experts: u64,
    kind: u32,
    alpha: f32,
    limit: f32,
    interleaved: u32,
    width: u32,
    rows: u32,
}

impl Units {
    fn new<'a>(
        access: &mut Access<'a>,
        units: activation::Units<'a>,
        pre_activations: u64,
        activations: &'a Tensor,
    ) -> Result<Self> {
        let (kind, alpha, limit) = match units.activation {
            Activation::SwiGlu => (0, 0.0, 0.0),
            Activation::ClampedSwiGlu { alpha, limit } => (1, alpha, limit),
            Activation::GeGlu => (2, 0.0, 0.0),
            Activation::GeGluTanh => (3, 0.0, 0.0),
            Activation::ReluSquared => (4, 0.0, 0.0),
        };
        Ok(Self {
            pre_activations,
            activations: access.write(activations)?,
            row_experts: access.read(units.packing.row_experts())?,
            kind,
            alpha,
            limit,
            interleaved: (units.interleaved && units.activation.is_gated()).into(),
            width: activations.shape()[1] as u32,
            rows: units.packing.rows() as u32,
        })
    }
}

pub(crate) fn activate<'a>(
    gpu: Gpu<'a>,
    units: activation::Units<'a>,
    bias: Option<&'a Tensor>,
    activations: &'a Tensor,
) -> Result<()> {
    #[repr(C)]
    struct Params {
        units: Units,
        bias: u64,
    }
    let access = &mut Access::new(gpu.cuda);
    let matrices = [Some(units.pre_activations), Some(activations), bias];
    let (kernel, vector) = instance("activate", activations.dtype(), &matrices);
    let pre_activations = access.write(units.pre_activations)?;
    let params = Params {
        units: Units::new(access, units, pre_activations, activations)?,
        bias: access.read_optional(bias)?,
    };
    let launch = Launch::new(activations.elements().div_ceil(vector * THREADS), THREADS);
    // SAFETY: `Params` mirrors `ForwardParams`, the entry point checked the shapes, the experts
    // are a packing's, and vectors are used only where they are aligned.
    unsafe { gpu.launch(&ACTIVATE, &kernel, launch, &params) }
}

pub(crate) fn activate_backward(gpu: Gpu<'_>, job: ActivateBackward<'_>) -> Result<()> {
    #[repr(C)]
    struct Params {
        units: Units,
        slot_rows: u64,
        weights: u64,
        grad: u64,
        grad_stride: usize,
        output_bias: u64,
        grad_pre_activations: u64,
        grad_weights: u64,
        hidden: u32,
        top_k: u32,
    }
    let (access, packing) = (&mut Access::new(gpu.cuda), job.units.packing);
    let [grad, bias] = job.output_bias.map_or([None; 2], |both| both.map(Some));
    let packed = [job.units.pre_activations, job.activations, job.grad_pre_activations].map(Some);
    let (kernel, _) = instance(
        "activate_backward",
        job.activations.dtype(),
        &[&packed[..], &[grad, bias]].concat(),
    );
    let pre_activations = access.read(job.units.pre_activations)?;
    let params = Params {
        units: Units::new(access, job.units, pre_activations, job.activations)?,
        slot_rows: access.read(packing.slot_rows())?,
        weights: access.read(job.weights)?,
        grad: access.read_optional(grad)?,
        grad_stride: grad.map_or(0, |grad| grad.strides()[0]),
        output_bias: access.read_optional(bias)?,
        grad_pre_activations: access.write(job.grad_pre_activations)?,
        grad_weights: access.write(job.grad_weights)?,
        hidden: grad.map_or(0, |grad| grad.shape()[1] as u32),
        top_k: packing.top_k() as u32,
    };
    // SAFETY: `Params` mirrors `BackwardParams`; the rest is as in `activate`.
    unsafe { gpu.launch(&ACTIVATE, &kernel, Launch::new(packing.rows(), THREADS), &params) }
}

pub(crate) fn add_bias(
    gpu: Gpu<'_>,
    packing: &Packing,
    bias: &Tensor,
    rows: &Tensor,
) -> Result<()> {
    #[repr(C)]
    struct Params {
        rows: Heads,
        bias: u64,
        row_experts: u64,
        height: u32,
        width: u32,
    }
    let access = &mut Access::new(gpu.cuda);
    let (kernel, vector) = instance("add_bias", rows.dtype(), &[Some(rows), Some(bias)]);
    let params = Params {
        rows: Heads::write(access, rows)?,
        bias: access.read(bias)?,
        row_experts: access.read(packing.row_experts())?,
        height: packing.rows() as u32,
        width: rows.shape()[1] as u32,
    };
    let launch = Launch::new(rows.elements().div_ceil(vector * THREADS), THREADS);
    // SAFETY: `Params` mirrors `AddParams`; the rest is as in `activate`.
    unsafe { gpu.launch(&BIAS, &kernel, launch, &params) }
}

pub(crate) fn bias_gradient(gpu: Gpu<'_>, job: BiasGradient<'_>) -> Result<()> {
    #[repr(C)]
    struct Params {
        rows: Heads,
        output: Heads,
        offsets: u64,
        row_slots: u64,
        row_tokens: u64,
        weights: u64,
        width: u32,
        accumulate: u32,
    }
    let (access, packing, rows) = (&mut Access::new(gpu.cuda), job.packing, job.rows.values);
    let ((kernel, vector), width) =
        (instance("bias_gradient", rows.dtype(), &[Some(rows)]), rows.shape()[1]);
    let params = Params {
        rows: Heads::read(access, rows)?,
        output: Heads::write(access, job.output)?,
        offsets: access.read(packing.offsets())?,
        row_slots: access.read(packing.row_slots())?,
        row_tokens: access.read_optional(job.rows.by_token.then(|| packing.row_tokens()))?,
        weights: access.read_optional(job.weights)?,
        width: width as u32,
        accumulate: job.accumulate.into(),
    };
    let grid = [width.div_ceil(32 * vector), packing.experts(), 1];
    // SAFETY: `Params` mirrors `GradientParams`; the rest is as in `activate`.
    unsafe { gpu.launch(&BIAS, &kernel, Launch { grid, ..Launch::new(0, 512) }, &params) }
}
