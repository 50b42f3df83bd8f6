//! Launches the kernels of `routing/`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::Gpu;
use crate::routing::{GroupedRule, Scoring, WeightRule};

static ROUTE: Image = image!("routing/route");
static GROUPED: Image = image!("routing/grouped");
static SELECTED: Image = image!("routing/selected");
static ADOPT: Image = image!("routing/adopt");

/// Tokens in a block, each with a warp.
const WARPS: usize = 4;
/// The most shared memory for a block's grouped keys. The largest row needs just this.
const GROUPED_SHARED_BYTES: usize = 32 * 1024;

#[derive(Default)]
#[repr(C)]
pub(super) struct ExpertIds {
    values: u64,
    width: usize,
}

impl ExpertIds {
    pub(super) fn read<'a>(access: &mut Access<'a>, ids: &'a Tensor) -> Result<Self> {
        Ok(Self { values: access.read(ids)?, width: ids.dtype().size() })
    }
}

/// The logits of a call, with its k.
#[derive(Default)]
#[repr(C)]
pub(super) struct Logits {
    values: u64,
    stride: usize,
    tokens: u32,
    experts: u32,
    top_k: u32,
    renormalize: u32,
}

impl Logits {
    pub(super) fn read<'a>(
        access: &mut Access<'a>,
        logits: &'a Tensor,
        top_k: usize,
        renormalize: bool,
    ) -> Result<Self> {
        Ok(Self {
            values: access.read(logits)?,
            stride: logits.strides()[0],
            tokens: logits.shape()[0] as u32,
            experts: logits.shape()[1] as u32,
            top_k: top_k as u32,
            renormalize: renormalize.into(),
        })
    }

    fn warp_per_token(&self, warps: usize) -> Launch {
        Launch::new((self.tokens as usize).div_ceil(warps), 32 * warps)
    }
}

#[repr(C)]
struct RouteParams {
    logits: Logits,
    ids: u64,
    weights: u64,
}

pub(crate) fn route(
    gpu: Gpu<'_>,
    logits: &Tensor,
    renormalize: bool,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = RouteParams {
        logits: Logits::read(&mut access, logits, ids.shape()[1], renormalize)?,
        ids: access.write(ids)?,
        weights: access.write(weights)?,
    };
    let name = format!("route_{}", logits.dtype());
    // SAFETY: the struct mirrors the kernel's, and the entry point checked the shapes and k ≤ E.
    unsafe { gpu.launch(&ROUTE, &name, params.logits.warp_per_token(WARPS), &params) }
}

#[repr(C)]
struct GroupedRouteParams {
    logits: Logits,
    bias: u64,
    ids: u64,
    weights: u64,
    groups: u32,
    top_groups: u32,
    sum_best_two: u32,
    scale: f32,
}

pub(crate) fn route_grouped(
    gpu: Gpu<'_>,
    logits: &Tensor,
    rule: GroupedRule<'_>,
    ids: &Tensor,
    weights: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = GroupedRouteParams {
        logits: Logits::read(&mut access, logits, ids.shape()[1], rule.renormalize)?,
        bias: access.read_optional(rule.bias)?,
        ids: access.write(ids)?,
        weights: access.write(weights)?,
        groups: rule.groups as u32,
        top_groups: rule.top_groups as u32,
        sum_best_two: rule.sum_best_two.into(),
        scale: rule.scale,
    };
    let warp_bytes = 4 * (logits.shape()[1] + rule.groups);
    let warps = WARPS.min(GROUPED_SHARED_BYTES / warp_bytes);
    let launch =
        Launch { shared_memory: warps * warp_bytes, ..params.logits.warp_per_token(warps) };
    let name = format!("route_grouped_{}", logits.dtype());
    // SAFETY: the struct mirrors the kernel's, each warp has its keys' shared memory, and the
    // entry point checked the shapes and that the kept groups hold k experts.
    unsafe { gpu.launch(&GROUPED, &name, launch, &params) }
}

#[repr(C)]
struct SelectedParams {
    logits: Logits,
    ids: ExpertIds,
    grad_weights: u64,
    output: u64,
    output_stride: usize,
    sigmoid: u32,
    scale: f32,
}

/// Writes the weights, or with `grad_weights` the gradient of the logits.
fn run_selected(
    gpu: Gpu<'_>,
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    grad_weights: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = SelectedParams {
        logits: Logits::read(&mut access, logits, ids.shape()[1], rule.renormalize)?,
        ids: ExpertIds::read(&mut access, ids)?,
        grad_weights: access.read_optional(grad_weights)?,
        output: access.write(output)?,
        output_stride: output.strides()[0],
        sigmoid: (rule.scoring == Scoring::Sigmoid).into(),
        scale: rule.scale,
    };
    let name = match grad_weights {
        None => format!("selected_weights_{}", logits.dtype()),
        Some(_) => format!("backward_{}_to_{}", logits.dtype(), output.dtype()),
    };
    // SAFETY: the struct mirrors the kernel's, the entry point checked the shapes, and the kernel
    // checks each id before it indexes with it.
    unsafe { gpu.launch(&SELECTED, &name, params.logits.warp_per_token(WARPS), &params) }
}

pub(crate) fn selected_weights(
    gpu: Gpu<'_>,
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    weights: &Tensor,
) -> Result<()> {
    run_selected(gpu, logits, ids, rule, None, weights)
}

pub(crate) fn selected_backward(
    gpu: Gpu<'_>,
    logits: &Tensor,
    ids: &Tensor,
    rule: WeightRule,
    grad_weights: &Tensor,
    grad_logits: &Tensor,
) -> Result<()> {
    run_selected(gpu, logits, ids, rule, Some(grad_weights), grad_logits)
}

#[repr(C)]
struct AdoptParams {
    ids: ExpertIds,
    weights: u64,
    clean_ids: u64,
    clean_weights: u64,
    slots: usize,
    experts: usize,
}

pub(crate) fn adopt(
    gpu: Gpu<'_>,
    ids: &Tensor,
    weights: &Tensor,
    experts: usize,
    clean_ids: &Tensor,
    clean_weights: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = AdoptParams {
        ids: ExpertIds::read(&mut access, ids)?,
        weights: access.read(weights)?,
        clean_ids: access.write(clean_ids)?,
        clean_weights: access.write(clean_weights)?,
        slots: ids.elements(),
        experts,
    };
    let launch = Launch::new(params.slots.div_ceil(256), 256);
    // SAFETY: the struct mirrors the kernel's, and all four tensors are contiguous, of one shape.
    unsafe { gpu.launch(&ADOPT, &format!("adopt_{}", weights.dtype()), launch, &params) }
}
