//! Launches `copy/copy.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};
use smallvec::SmallVec;

use super::Gpu;

static IMAGE: Image = image!("copy/copy");

const MAX_AXES: usize = 8;
const THREADS: usize = 256;
const RUN: usize = 8;
const TILE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
enum Mode {
    Elements,
    Runs,
    Tiles,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
struct Axis {
    extent: usize,
    source_stride: usize,
    target_stride: usize,
}

#[repr(C)]
struct Params {
    source: u64,
    target: u64,
    axes: [Axis; MAX_AXES],
    count: usize,
    rank: u32,
    mode: Mode,
}

type Axes = SmallVec<[Axis; MAX_AXES]>;

/// The fewest axes that describe the copy, the target's innermost first.
fn merged_axes(source: &Tensor, target: &Tensor) -> Axes {
    let describe = |axis: usize| Axis {
        extent: source.shape()[axis],
        source_stride: source.strides()[axis],
        target_stride: target.strides()[axis],
    };
    let mut axes: Axes = (0..source.shape().len()).map(describe).collect();
    axes.retain(|axis| axis.extent > 1);
    axes.sort_by_key(|axis| axis.target_stride);
    axes.dedup_by(|outer, inner| {
        let continues = outer.source_stride == inner.source_stride * inner.extent
            && outer.target_stride == inner.target_stride * inner.extent;
        if continues {
            inner.extent *= outer.extent;
        }
        continues
    });
    axes
}

/// Picks the fastest mode that the layout allows, and arranges `axes` for it.
fn choose_mode(axes: &mut Axes, addresses_aligned: bool) -> Mode {
    let Some((inner, outer)) = axes.split_first_mut().filter(|split| split.0.target_stride == 1)
    else {
        return Mode::Elements;
    };
    let whole_runs = |axis: &Axis| (axis.source_stride | axis.target_stride).is_multiple_of(RUN);
    if inner.source_stride == 1 {
        if !(addresses_aligned && inner.extent.is_multiple_of(RUN) && outer.iter().all(whole_runs))
        {
            return Mode::Elements;
        }
        *inner = Axis { extent: inner.extent / RUN, source_stride: RUN, target_stride: RUN };
        return Mode::Runs;
    }
    let fills_tiles = |axis: &Axis| axis.extent >= TILE / 2;
    match outer.iter().position(|axis| axis.source_stride == 1 && fills_tiles(axis)) {
        Some(dense) if fills_tiles(inner) => {
            outer.swap(0, dense);
            Mode::Tiles
        }
        _ => Mode::Elements,
    }
}

pub(crate) fn copy(gpu: Gpu<'_>, source: &Tensor, target: &Tensor) -> Result<()> {
    if source.elements() == 0 {
        return Ok(());
    }
    let mut axes = merged_axes(source, target);
    if axes.len() > MAX_AXES {
        return (0..source.shape()[0])
            .try_for_each(|index| copy(gpu, &source.select(0, index)?, &target.select(0, index)?));
    }
    let mode = choose_mode(&mut axes, (source.address() | target.address()).is_multiple_of(16));
    let count: usize = axes.iter().map(|axis| axis.extent).product();
    let blocks = match (mode, &axes[..]) {
        (Mode::Tiles, [inner, outer, ..]) => {
            let tiles = inner.extent.div_ceil(TILE) * outer.extent.div_ceil(TILE);
            count / (inner.extent * outer.extent) * tiles
        }
        _ => count.div_ceil(THREADS),
    };
    let mut access = Access::new(&gpu);
    let params = Params {
        source: access.read(source)?,
        target: access.write(target)?,
        axes: std::array::from_fn(|axis| axes.get(axis).copied().unwrap_or_default()),
        count,
        rank: axes.len() as u32,
        mode,
    };
    let name = match (source.dtype(), target.dtype()) {
        (from, to) if from == to => format!("copy_{}", from.size()),
        (from, to) => format!("copy_{from}_to_{to}"),
    };
    // SAFETY: `Params` mirrors `CopyParams`, and the axes cover exactly the two tensors' elements.
    unsafe { gpu.launch(&IMAGE, &name, Launch::new(blocks, THREADS), &params) }
}

pub(crate) fn split(gpu: Gpu<'_>, source: &Tensor, [first, second]: [&Tensor; 2]) -> Result<()> {
    let width = first.shape()[2];
    copy(gpu, &source.narrow(2, 0, width)?, first)?;
    copy(gpu, &source.narrow(2, width, width)?, second)
}
