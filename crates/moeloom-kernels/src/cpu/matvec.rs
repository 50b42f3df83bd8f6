//! A matrix times a vector, with the bits of the GPU's.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    convert::{Format, with_format},
    isa::prefetch,
    lines::{Input, Output},
    math::fold_halves,
    parallel::for_each_row,
    vectorized,
};
use crate::matvec::LANES;

/// How far ahead a row is prefetched. The hardware's prefetcher starts anew on each page.
const BYTES_AHEAD: usize = 4096;

pub(crate) fn matvec(
    tuning: Tuning,
    weights: &Tensor,
    x: &Tensor,
    output: &Tensor,
    accumulate: bool,
) -> Result<()> {
    let (isa, input, column) = (Isa::new(tuning), Input::new(weights)?, output.unsqueeze(1)?);
    // The borrow makes an output that overlaps `x` an error, as it is on a GPU.
    let x_input = Input::new(x)?;
    let x = x_input.row_values(isa, 0);
    for_each_row([Output::new(&column)?], x.len() + LANES, 0, |row, [mut answer], _| {
        let bytes = input.row(row).dense_bytes(x.len());
        let sum = if x.is_empty() {
            0.0
        } else {
            with_format!(weights.dtype(), F => exact_dot::<F>(isa, bytemuck::cast_slice(bytes), &x))
        };
        let mut earlier = [-0.0];
        if accumulate {
            answer.load(isa, &mut earlier);
        }
        answer.store(isa, &[sum + earlier[0]]);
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
