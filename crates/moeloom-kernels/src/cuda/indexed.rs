//! Launches `decoder/indexed.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::Gpu;
use crate::indexed::Direction;

static IMAGE: Image = image!("decoder/indexed");

const THREADS: usize = 256;

#[repr(C)]
struct Params {
    table: u64,
    table_stride: usize,
    rows: u64,
    rows_stride: usize,
    indices: u64,
    units: usize,
    row_units: usize,
    table_rows: u32,
    writes_table: u32,
}

pub(crate) fn move_rows(
    gpu: Gpu<'_>,
    direction: Direction,
    table: &Tensor,
    indices: &Tensor,
    rows: &Tensor,
) -> Result<()> {
    let ([table_rows, width], size) = (table.dims("table")?, table.dtype().size());
    let pitch =
        |tensor: &Tensor| if tensor.shape()[0] > 1 { tensor.strides()[0] * size } else { 0 };
    let aligned = (table.address() | rows.address() | pitch(table) | pitch(rows) | (width * size))
        .is_multiple_of(16);
    let (unit, puts) = (if aligned { 16 } else { 2 }, direction == Direction::Put);
    let mut access = Access::new(&gpu);
    let params = Params {
        table: if puts { access.write(table)? } else { access.read(table)? },
        table_stride: pitch(table) / unit,
        rows: if puts { access.read(rows)? } else { access.write(rows)? },
        rows_stride: pitch(rows) / unit,
        indices: access.read(indices)?,
        units: rows.bytes() / unit,
        row_units: width * size / unit,
        table_rows: table_rows as u32,
        writes_table: puts.into(),
    };
    let launch = Launch::new(params.units.div_ceil(THREADS), THREADS);
    // SAFETY: `Params` mirrors `IndexedParams`, the entry point checked the shapes, and the kernel
    // checks each index.
    unsafe { gpu.launch(&IMAGE, &format!("move_rows_{unit}"), launch, &params) }
}

pub(crate) fn increment(gpu: Gpu<'_>, counters: &Tensor) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = [access.write(counters)?, counters.elements() as u64];
    let launch = Launch::new(counters.elements().div_ceil(THREADS), THREADS);
    // SAFETY: the two words mirror `IncrementParams`, and the counters are contiguous.
    unsafe { gpu.launch(&IMAGE, "increment", launch, &params) }
}
