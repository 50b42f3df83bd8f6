//! A matrix times a vector, with the bits of the GPU's.

use moeloom_core::{DType, Result, Tensor, Tuning, WeightsRef};

use super::{
    Isa,
    convert::{Format, with_format},
    isa::prefetch,
    lines::{Input, Output},
    math::fold_halves,
    parallel::for_each_row,
    vectorized,
};
use crate::{
    gemm::{Operand, Projection},
    matvec::LANES,
};

/// How far ahead a row is prefetched. The hardware's prefetcher starts anew on each page.
const BYTES_AHEAD: usize = 4096;

pub(crate) fn matvec(
    tuning: Tuning,
    weights: WeightsRef<'_>,
    x: &Tensor,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    // The borrow makes an output that overlaps `x` an error, as it is on a GPU.
    let (isa, x_input) = (Isa::new(tuning), Input::new(x)?);
    let Some(weights) = weights.plain() else {
        let sums = quantized_sums(tuning, weights, x)?.to_vec::<f32>()?;
        return store_sums(isa, output, accumulate, 1, |row| sums[row]);
    };
    let (input, x) = (Input::new(weights)?, x_input.row_values(isa, 0));
    store_sums(isa, output, accumulate, x.len() + LANES, |row| {
        if x.is_empty() {
            return 0.0;
        }
        let bytes = input.row(row).dense_bytes(x.len());
        with_format!(weights.dtype(), F => exact_dot::<F>(isa, bytemuck::cast_slice(bytes), &x))
    })
}

fn quantized_sums(tuning: Tuning, weights: WeightsRef<'_>, x: &Tensor) -> Result<Tensor> {
    let sums = Tensor::empty(&[1, weights.shape()[0]], DType::F32, x.device())?;
    let (x, weights) = (x.unsqueeze(0)?, weights.unsqueeze(0)?);
    let job = Projection {
        packing: None,
        input: Operand::in_order(&x),
        weights: weights.as_ref(),
        more_weights: None,
        transposed: false,
        output: &sums,
        output_by_slot: false,
    };
    super::gemm::project(tuning, job).map(|()| sums)
}

/// Writes `sum(row)`, which is worth `cost` streamed elements, for each row of `output`.
fn store_sums(
    isa: Isa,
    output: &Tensor,
    accumulate: bool,
    cost: usize,
    sum: impl Fn(usize) -> f32 + Sync,
) -> Result<()> {
    for_each_row([Output::new(&output.unsqueeze(1)?)?], cost, 0, |row, [mut answer], _| {
        let mut earlier = [-0.0];
        if accumulate {
            answer.load(isa, &mut earlier);
        }
        answer.store(isa, &[sum(row) + earlier[0]]);
    });
    Ok(())
}

/// A dot product in the defined order.
pub(super) fn exact_dot<F: Format>(isa: Isa, row: &[F::Bits], x: &[f32]) -> f32 {
    let ((steps, row_tail), (x_steps, x_tail)) = (row.as_chunks::<LANES>(), x.as_chunks::<LANES>());
    vectorized!(isa, {
        let mut lanes = [0.0f32; LANES];
        for (step, x) in steps.iter().zip(x_steps) {
            for line in 0..size_of_val(step) / 64 {
                prefetch(step.as_ptr().cast::<u8>().wrapping_add(BYTES_AHEAD + 64 * line));
            }
            for lane in 0..LANES {
                lanes[lane] = F::widen(step[lane]).mul_add(x[lane], lanes[lane]);
            }
        }
        for ((lane, &bits), &x) in lanes.iter_mut().zip(row_tail).zip(x_tail) {
            *lane = F::widen(bits).mul_add(x, *lane);
        }
        fold_halves(&mut lanes, |a, b| a + b)
    })
}
