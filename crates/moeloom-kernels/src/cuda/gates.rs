//! Launches `qwen/gates.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{Gpu, heads::Heads, operands::Parameters};
use crate::gates::{DeltaControls, Gate};

static IMAGE: Image = image!("qwen/gates");

const THREADS: usize = 256;
const VECTORS_PER_THREAD: usize = 2;

#[repr(C)]
struct GateParams {
    input: Heads,
    gate: Heads,
    output: Heads,
    token_gate: Parameters,
    vectors: usize,
    heads: u32,
    row_vectors: u32,
    aligned: u64,
}

pub(crate) fn sigmoid_gate(
    gpu: Gpu<'_>,
    x: &Tensor,
    gate: Gate<'_>,
    result: &Tensor,
) -> Result<()> {
    let ([_, heads, width], dtype) = (x.dims("x")?, x.dtype());
    let mut access = Access::new(&gpu);
    let [input, output] = Heads::read_and_write(&mut access, x, result)?;
    let (gate, token_gate) = match gate {
        Gate::ByToken(logits) => (Heads::default(), Parameters::read(&mut access, logits)?),
        Gate::ByElement(gate) => (Heads::read(&mut access, gate)?, Parameters::default()),
    };
    let widest = 16 / dtype.size();
    let aligned = width.is_multiple_of(widest)
        && [input, gate, output].iter().all(|rows| rows.is_aligned(widest, dtype.size()));
    let vector = if aligned { widest } else { 1 };
    let (vectors, heads, row_vectors) =
        (x.elements() / vector, heads as u32, (width / vector) as u32);
    let params = GateParams {
        input,
        gate,
        output,
        token_gate,
        vectors,
        heads,
        row_vectors,
        aligned: aligned.into(),
    };
    let launch = Launch::new(vectors.div_ceil(VECTORS_PER_THREAD * THREADS), THREADS);
    // SAFETY: the two `GateParams` match, the entry point checked the shapes, and vectors are used
    // only where they are aligned.
    unsafe { gpu.launch(&IMAGE, &format!("sigmoid_gate_{dtype}"), launch, &params) }
}

#[repr(C)]
struct ControlParams {
    a: Heads,
    b: Heads,
    log_decay: Heads,
    beta: Heads,
    ssm_a: Parameters,
    dt_bias: Parameters,
    tokens: u32,
    heads: u32,
}

pub(crate) fn delta_controls(gpu: Gpu<'_>, job: DeltaControls<'_>) -> Result<()> {
    let [tokens, heads] = job.a.dims("a")?;
    let mut access = Access::new(&gpu);
    let params = ControlParams {
        a: Heads::read(&mut access, job.a)?,
        b: Heads::read(&mut access, job.b)?,
        log_decay: Heads::write(&mut access, job.log_decay)?,
        beta: Heads::write(&mut access, job.beta)?,
        ssm_a: Parameters::read(&mut access, job.ssm_a)?,
        dt_bias: Parameters::read(&mut access, job.dt_bias)?,
        tokens: tokens as u32,
        heads: heads as u32,
    };
    let launch = Launch::new(job.a.elements().div_ceil(THREADS), THREADS);
    // SAFETY: the two `ControlParams` match, and the entry point checked the shapes.
    unsafe { gpu.launch(&IMAGE, &format!("delta_controls_{}", job.a.dtype()), launch, &params) }
}
