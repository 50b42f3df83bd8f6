//! Launches `routing/sharding.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::Gpu;
use crate::sharding::Sharding;

static IMAGE: Image = image!("routing/sharding");

#[repr(C)]
struct Params {
    ids: u64,
    output: u64,
    /// Tokens, k, experts, ranks and the rank.
    counts: [u32; 5],
}

fn run(
    gpu: Gpu<'_>,
    (name, threads): (&str, usize),
    sharding: Sharding,
    rank: usize,
    [ids, output]: [&Tensor; 2],
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let counts = [ids.shape()[0], ids.shape()[1], sharding.experts, sharding.ranks, rank];
    let params = Params {
        ids: access.read(ids)?,
        output: access.write(output)?,
        counts: counts.map(|count| count as u32),
    };
    // SAFETY: `Params` mirrors `ShardingParams`, and the entry points checked both shapes.
    unsafe { gpu.launch(&IMAGE, name, Launch::new(threads.div_ceil(128), 128), &params) }
}

pub(crate) fn destinations(
    gpu: Gpu<'_>,
    sharding: Sharding,
    ids: &Tensor,
    output: &Tensor,
) -> Result<()> {
    run(gpu, ("destinations", ids.shape()[0]), sharding, 0, [ids, output])
}

pub(crate) fn localize(
    gpu: Gpu<'_>,
    sharding: Sharding,
    rank: usize,
    ids: &Tensor,
    output: &Tensor,
) -> Result<()> {
    run(gpu, ("localize", ids.elements()), sharding, rank, [ids, output])
}
