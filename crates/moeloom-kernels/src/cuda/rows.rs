//! Launches `rows/rows.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::Gpu;
use crate::{packing::Packing, rows::CombineBackward};

static IMAGE: Image = image!("rows/rows");

const THREADS: usize = 256;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Matrix {
    values: u64,
    stride: usize,
}

impl Matrix {
    fn read<'a>(access: &mut Access<'a>, tensor: &'a Tensor) -> Result<Self> {
        Ok(Self { values: access.read(tensor)?, stride: tensor.strides()[0] })
    }

    fn write<'a>(access: &mut Access<'a>, tensor: &'a Tensor) -> Result<Self> {
        Ok(Self { values: access.write(tensor)?, stride: tensor.strides()[0] })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Params {
    packed: Matrix,
    by_token: Matrix,
    extra: Matrix,
    slot_rows: u64,
    real_rows: u64,
    weights: u64,
    grad_weights: u64,
    tokens: u32,
    top_k: u32,
    width: u32,
    aligned: u32,
}

/// What a kernel gives a thread or a warp to.
enum Unit {
    ThreadPerTokenVector,
    ThreadPerSlot,
    WarpPerSlot,
}

impl Params {
    fn new<'a>(access: &mut Access<'a>, packing: &'a Packing) -> Result<Self> {
        Ok(Self {
            slot_rows: access.read(packing.slot_rows())?,
            real_rows: access.read(packing.offsets())? + 4 * packing.experts() as u64,
            tokens: packing.tokens() as u32,
            top_k: packing.top_k() as u32,
            ..Self::default()
        })
    }

    /// Runs `kernel` on matrices with the dtype and width of `like`.
    fn launch(mut self, gpu: Gpu<'_>, kernel: &str, like: &Tensor, unit: Unit) -> Result<()> {
        let (dtype, width) = (like.dtype(), like.shape()[1]);
        let vector = 16 / dtype.size();
        let fits = |matrix: &Matrix| {
            matrix.values.is_multiple_of(16) && matrix.stride.is_multiple_of(vector)
        };
        let aligned = width.is_multiple_of(vector)
            && [self.packed, self.by_token, self.extra].iter().all(fits);
        (self.width, self.aligned) = (width as u32, aligned.into());
        let threads_per_token = match unit {
            Unit::ThreadPerTokenVector if aligned => width / vector,
            Unit::ThreadPerTokenVector => width,
            Unit::ThreadPerSlot => self.top_k as usize,
            Unit::WarpPerSlot => 32 * self.top_k as usize,
        };
        let blocks = (self.tokens as usize * threads_per_token).div_ceil(THREADS);
        // SAFETY: `Params` mirrors `RowsParams`, the entry points checked each tensor against the
        // packing, and a packing's rows are in range.
        unsafe {
            gpu.launch(&IMAGE, &format!("{kernel}_{dtype}"), Launch::new(blocks, THREADS), &self)
        }
    }
}

pub(crate) fn gather(
    gpu: Gpu<'_>,
    packing: &Packing,
    tokens: &Tensor,
    packed: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = Params {
        by_token: Matrix::read(&mut access, tokens)?,
        packed: Matrix::write(&mut access, packed)?,
        ..Params::new(&mut access, packing)?
    };
    params.launch(gpu, "gather", packed, Unit::ThreadPerTokenVector)
}

pub(crate) fn sum_slots(
    gpu: Gpu<'_>,
    packing: &Packing,
    packed: &Tensor,
    weights: Option<&Tensor>,
    addend: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = Params {
        packed: Matrix::read(&mut access, packed)?,
        extra: addend.map_or(Ok(Matrix::default()), |addend| Matrix::read(&mut access, addend))?,
        weights: access.read_optional(weights)?,
        by_token: Matrix::write(&mut access, output)?,
        ..Params::new(&mut access, packing)?
    };
    params.launch(gpu, "sum_slots", packed, Unit::ThreadPerTokenVector)
}

pub(crate) fn combine_backward(gpu: Gpu<'_>, job: CombineBackward<'_>) -> Result<()> {
    let mut access = Access::new(&gpu);
    let mut params = Params {
        packed: Matrix::read(&mut access, job.packed)?,
        by_token: Matrix::read(&mut access, job.grad)?,
        weights: access.read(job.weights)?,
        extra: Matrix::write(&mut access, job.grad_packed)?,
        grad_weights: access.write(job.grad_weights)?,
        ..Params::new(&mut access, job.packing)?
    };
    if job.serial {
        params.launch(gpu, "serial_dots", job.packed, Unit::ThreadPerSlot)?;
        params.grad_weights = 0;
    }
    params.launch(gpu, "combine_backward", job.packed, Unit::WarpPerSlot)
}

pub(crate) fn zero_padding(
    gpu: Gpu<'_>,
    packing: &Packing,
    by_slot: bool,
    values: &Tensor,
) -> Result<()> {
    let mut access = Access::new(&gpu);
    let params = Params {
        packed: Matrix::write(&mut access, values)?,
        slot_rows: access.read(if by_slot { packing.slot_rows() } else { packing.row_slots() })?,
        ..Params::new(&mut access, packing)?
    };
    params.launch(gpu, "zero_padding", values, Unit::ThreadPerSlot)
}
