//! Launches `routing/losses.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::{
    Gpu,
    routing::{ExpertIds, Logits},
};
use crate::{losses::Losses, routing::Scoring};

static IMAGE: Image = image!("routing/losses");

#[derive(Default)]
#[repr(C)]
struct Params {
    logits: Logits,
    ids: ExpertIds,
    mask: u64,
    counts: u64,
    scratch: u64,
    values: u64,
    grad_logits: u64,
    parts: u32,
    sigmoid: u32,
}

impl Params {
    /// What both passes read.
    fn new<'a>(access: &mut Access<'a>, job: Losses<'a>, top_k: usize) -> Result<Self> {
        Ok(Self {
            logits: Logits::read(access, job.logits, top_k, false)?,
            mask: access.read_optional(job.mask)?,
            sigmoid: (job.scoring == Scoring::Sigmoid).into(),
            ..Self::default()
        })
    }
}

pub(crate) fn forward(
    gpu: Gpu<'_>,
    job: Losses<'_>,
    ids: &Tensor,
    scratch: &Tensor,
    values: &Tensor,
) -> Result<()> {
    let (access, parts) = (&mut Access::new(gpu.cuda), scratch.shape()[0]);
    let params = Params {
        ids: ExpertIds::read(access, ids)?,
        counts: access.write(job.counts)?,
        scratch: access.write(scratch)?,
        values: access.write(values)?,
        parts: parts as u32,
        ..Params::new(access, job, ids.shape()[1])?
    };
    let launch = Launch { shared_memory: job.counts.bytes(), ..Launch::new(parts, 1024) };
    // SAFETY: `Params` mirrors `LossParams`, the entry point checked the shapes, and the kernel
    // skips ids that are out of range.
    unsafe {
        gpu.launch(&IMAGE, &format!("loss_parts_{}", job.logits.dtype()), launch, &params)?;
        gpu.launch(&IMAGE, "sum_loss_parts", Launch::new(1, 1024), &params)
    }
}

pub(crate) fn backward(
    gpu: Gpu<'_>,
    job: Losses<'_>,
    grad: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    let access = &mut Access::new(gpu.cuda);
    let params = Params {
        counts: access.read(job.counts)?,
        values: access.read(grad)?,
        grad_logits: access.write(grad_logits)?,
        ..Params::new(access, job, 0)?
    };
    let launch = Launch::new(job.logits.shape()[0].div_ceil(4), 128);
    // SAFETY: `Params` mirrors `LossParams`, and the entry point checked the shapes.
    unsafe { gpu.launch(&IMAGE, &format!("loss_backward_{}", job.logits.dtype()), launch, &params) }
}
