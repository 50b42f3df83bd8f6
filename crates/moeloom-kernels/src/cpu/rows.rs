//! Moving rows between token order and packed order.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output},
    math::dot,
    parallel::for_each_row,
    vectorized,
};
use crate::{
    packing::{NONE, Packing},
    rows::CombineBackward,
};

/// Packed rows lie anywhere, so each is asked for this many slots before its turn.
const SLOTS_AHEAD: usize = 4;

fn prefetch_ahead(packed: &Input<'_>, slot_rows: &[u32], slot: usize, width: usize) {
    if let Some(&row) = slot_rows.get(slot + SLOTS_AHEAD).filter(|&&row| row != NONE) {
        packed.row(row as usize).prefetch(width);
    }
}

pub(crate) fn gather(_: Tuning, packing: &Packing, tokens: &Tensor, packed: &Tensor) -> Result<()> {
    let (row_tokens, input) = (packing.row_tokens().host::<u32>()?, Input::new(tokens)?);
    for_each_row(
        [Output::new(packed)?],
        packed.shape()[1],
        0,
        |row, [mut line], _| match row_tokens[row] {
            NONE => line.zero(),
            token => line.copy_from(input.row(token as usize)),
        },
    );
    Ok(())
}

pub(crate) fn sum_slots(
    tuning: Tuning,
    packing: &Packing,
    packed: &Tensor,
    weights: Option<&Tensor>,
    addend: Option<&Tensor>,
    output: &Tensor,
) -> Result<()> {
    let (isa, top_k, width) = (Isa::new(tuning), packing.top_k(), packed.shape()[1]);
    let (slot_rows, packed) = (packing.slot_rows().host::<u32>()?, Input::new(packed)?);
    let weights = weights.map(Tensor::host::<f32>).transpose()?;
    let addend = addend.map(Input::new).transpose()?;
    for_each_row([Output::new(output)?], top_k * width, 2 * width, |token, [mut line], scratch| {
        let (sums, values) = scratch.split_at_mut(width);
        sums.fill(0.0);
        for slot in token * top_k..(token + 1) * top_k {
            prefetch_ahead(&packed, &slot_rows, slot, width);
            let weight = weights.as_ref().map_or(1.0, |weights| weights[slot]);
            match slot_rows[slot] {
                NONE => sums.iter_mut().for_each(|sum| *sum += weight * 0.0),
                row => add_scaled(isa, sums, weight, packed.row(row as usize).widened(isa, values)),
            }
        }
        if let Some(addend) = &addend {
            add_scaled(isa, sums, 1.0, addend.row(token).widened(isa, values));
        }
        line.store(isa, sums);
    });
    Ok(())
}

pub(super) fn add_scaled(isa: Isa, sums: &mut [f32], scale: f32, values: &[f32]) {
    vectorized!(
        isa,
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum = value.mul_add(scale, *sum);
        }
    )
}

pub(crate) fn combine_backward(tuning: Tuning, job: CombineBackward<'_>) -> Result<()> {
    let (isa, top_k, width) = (Isa::new(tuning), job.packing.top_k(), job.packed.shape()[1]);
    let (packed, grad) = (Input::new(job.packed)?, Input::new(job.grad)?);
    let (slot_rows, weights) = (job.packing.slot_rows().host::<u32>()?, job.weights.host::<f32>()?);
    let grad_weights = Output::new(job.grad_weights)?;
    zero_padding(tuning, job.packing, false, job.grad_packed)?;
    let grad_packed = Output::new(job.grad_packed)?;
    for_each_row([grad_weights], 2 * top_k * width, 2 * width, |token, [mut line], scratch| {
        let (grad_values, values) = scratch.split_at_mut(width);
        let grad = grad.row(token).widened(isa, grad_values);
        for (slot, grad_weight) in (token * top_k..).zip(line.as_slice::<f32>()) {
            prefetch_ahead(&packed, &slot_rows, slot, width);
            *grad_weight = 0.0;
            if slot_rows[slot] == NONE {
                continue;
            }
            let (row, weight) = (slot_rows[slot] as usize, weights[slot]);
            let packed = packed.row(row).widened(isa, values);
            *grad_weight = vectorized!(
                isa,
                if job.serial {
                    packed.iter().zip(grad).fold(0.0, |sum, (&value, &grad)| sum + value * grad)
                } else {
                    dot(packed, grad)
                }
            );
            // SAFETY: each row has one slot, and each slot is visited once.
            unsafe { grad_packed.part(row, 0, width) }.store_each(
                isa,
                grad,
                grad,
                move |grad, _| weight * grad,
            );
        }
    });
    Ok(())
}

pub(crate) fn zero_padding(
    _: Tuning,
    packing: &Packing,
    by_slot: bool,
    values: &Tensor,
) -> Result<()> {
    let partners = if by_slot { packing.slot_rows() } else { packing.row_slots() }.host::<u32>()?;
    let padding = packing.rows() - packing.offsets().host::<u32>()?[packing.experts()] as usize;
    if padding > 0 {
        let cost = padding * values.shape()[1] / packing.rows();
        for_each_row([Output::new(values)?], cost, 0, |row, [mut line], _| {
            if partners[row] == NONE {
                line.zero();
            }
        });
    }
    Ok(())
}
