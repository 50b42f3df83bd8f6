//! Biases and activations, a packed row at a time.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Line, LineMut, Output},
    math::dot,
    parallel::for_each_row,
    rows::add_scaled,
    slopes::{differentiate, with_slopes},
    vectorized,
};
use crate::{
    activation::{ActivateBackward, BiasGradient, Units},
    packing::{NONE, Packing},
};

/// The order of g and u in a row of pre-activations.
#[derive(Clone, Copy)]
enum Order {
    Halves,
    Interleaved,
    UpAlone,
}

impl Order {
    fn of(units: Units<'_>) -> Self {
        match (units.activation.is_gated(), units.interleaved) {
            (false, _) => Self::UpAlone,
            (true, true) => Self::Interleaved,
            (true, false) => Self::Halves,
        }
    }

    /// Calls `visit` with each element of `row` and its partner in `gates` or `ups`.
    #[inline(always)]
    fn pair(
        self,
        row: &mut [f32],
        [gates, ups]: [&mut [f32]; 2],
        visit: impl Fn(&mut f32, &mut f32),
    ) {
        let in_order = |row: &mut [f32], half: &mut [f32]| {
            row.iter_mut().zip(half).for_each(|(stored, apart)| visit(stored, apart));
        };
        match self {
            Self::UpAlone => in_order(row, ups),
            Self::Halves => {
                let (first, second) = row.split_at_mut(gates.len());
                in_order(first, gates);
                in_order(second, ups);
            }
            Self::Interleaved => {
                for (([first, second], gate), up) in
                    row.as_chunks_mut().0.iter_mut().zip(gates).zip(ups)
                {
                    visit(first, gate);
                    visit(second, up);
                }
            }
        }
    }
}

fn add_line(isa: Isa, line: &mut LineMut<'_>, bias: Line<'_>, [own, other]: [&mut [f32]; 2]) {
    line.load(isa, own);
    line.store_each(isa, own, bias.widened(isa, other), |value, bias| value + bias);
}

pub(crate) fn activate(
    tuning: Tuning,
    units: Units<'_>,
    bias: Option<&Tensor>,
    activations: &Tensor,
) -> Result<()> {
    let (isa, order, width) = (Isa::new(tuning), Order::of(units), activations.shape()[1]);
    let (experts, bias) =
        (units.packing.row_experts().host::<u32>()?, bias.map(Input::new).transpose()?);
    let outputs = [Output::new(activations)?, Output::new(units.pre_activations)?];
    let both = outputs[1].width();
    for_each_row(outputs, 8 * width, both + 2 * width, |row, [mut line, mut pre], scratch| {
        if experts[row] == NONE {
            return;
        }
        let (stored, halves) = scratch.split_at_mut(both);
        if let Some(bias) = &bias {
            add_line(isa, &mut pre, bias.row(experts[row] as usize), [stored, &mut halves[..both]]);
        }
        pre.load(isa, stored);
        let (gates, ups) = halves.split_at_mut(width);
        vectorized!(isa, order.pair(stored, [gates, ups], |stored, apart| *apart = *stored));
        with_slopes!(units.activation, function => vectorized!(isa, for (gate, &up) in gates.iter_mut().zip(&*ups) {
            *gate = function(*gate, up).value;
        }));
        line.store(isa, gates);
    });
    Ok(())
}

pub(crate) fn activate_backward(tuning: Tuning, job: ActivateBackward<'_>) -> Result<()> {
    let (isa, order, packing) = (Isa::new(tuning), Order::of(job.units), job.units.packing);
    let (slot_rows, experts) =
        (packing.slot_rows().host::<u32>()?, packing.row_experts().host::<u32>()?);
    let (saved, weights) = (Input::new(job.units.pre_activations)?, job.weights.host::<f32>()?);
    let (activations, grad_saved) =
        (Output::new(job.activations)?, Output::new(job.grad_pre_activations)?);
    let output_bias = match job.output_bias {
        Some([grad, bias]) => Some((Input::new(grad)?, Input::new(bias)?)),
        None => None,
    };
    let hidden = job.output_bias.map_or(0, |[grad, _]| grad.shape()[1]);
    let (width, both) = (activations.width(), grad_saved.width());
    let by_slot = job.grad_weights.reshape(&[packing.rows(), 1])?;
    let scratch = (both + 4 * width).max(2 * hidden);
    for_each_row([Output::new(&by_slot)?], 16 * width, scratch, |slot, [mut line], scratch| {
        let total = &mut line.as_slice::<f32>()[0];
        *total = 0.0;
        if slot_rows[slot] == NONE {
            return;
        }
        let (row, weight) = (slot_rows[slot] as usize, weights[slot]);
        if let Some((grad, bias)) = &output_bias {
            let (first, second) = scratch[..2 * hidden].split_at_mut(hidden);
            let grad = grad.row(slot / packing.top_k()).widened(isa, first);
            let bias = bias.row(experts[row] as usize).widened(isa, second);
            *total = vectorized!(isa, dot(grad, bias));
        }
        // SAFETY: each row has one slot, and each slot is visited once.
        let (mut line, mut grad_line) =
            unsafe { (activations.part(row, 0, width), grad_saved.part(row, 0, both)) };
        let (stored, mut rest) = scratch.split_at_mut(both);
        let [grad, gates, ups, values] =
            [(); 4].map(|()| rest.split_off_mut(..width).expect("sized above"));
        saved.row(row).load(isa, stored);
        line.load(isa, grad);
        vectorized!(isa, order.pair(stored, [gates, ups], |stored, apart| *apart = *stored));
        with_slopes!(job.units.activation, function =>
            vectorized!(isa, differentiate(function, (weight, grad), [gates, ups, values])));
        vectorized!(isa, order.pair(stored, [gates, ups], |stored, apart| *stored = *apart));
        *total += vectorized!(isa, dot(grad, values));
        grad_line.store(isa, stored);
        line.store_each(isa, values, values, move |value, _| weight * value);
    });
    Ok(())
}

pub(crate) fn add_bias(
    tuning: Tuning,
    packing: &Packing,
    bias: &Tensor,
    rows: &Tensor,
) -> Result<()> {
    let (isa, width) = (Isa::new(tuning), rows.shape()[1]);
    let (experts, bias) = (packing.row_experts().host::<u32>()?, Input::new(bias)?);
    for_each_row([Output::new(rows)?], 2 * width, 2 * width, |row, [mut line], scratch| {
        if experts[row] != NONE {
            add_line(
                isa,
                &mut line,
                bias.row(experts[row] as usize),
                scratch.split_at_mut(width).into(),
            );
        }
    });
    Ok(())
}

pub(crate) fn bias_gradient(tuning: Tuning, job: BiasGradient<'_>) -> Result<()> {
    let (isa, packing, width) = (Isa::new(tuning), job.packing, job.output.shape()[1]);
    let (offsets, slots) = (packing.offsets().host::<u32>()?, packing.row_slots().host::<u32>()?);
    let (input, weights) =
        (Input::new(job.rows.values)?, job.weights.map(Tensor::host::<f32>).transpose()?);
    let cost = width * packing.rows().div_ceil(packing.experts());
    for_each_row([Output::new(job.output)?], cost, 2 * width, |expert, [mut line], scratch| {
        let (sums, values) = scratch.split_at_mut(width);
        sums.fill(0.0);
        for row in offsets[expert] as usize..offsets[expert + 1] as usize {
            let slot = slots[row] as usize;
            let source = input.row(if job.rows.by_token { slot / packing.top_k() } else { row });
            let weight = weights.as_ref().map_or(1.0, |weights| weights[slot]);
            add_scaled(isa, sums, weight, source.widened(isa, values));
        }
        if job.accumulate {
            add_scaled(isa, line.as_slice(), 1.0, sums);
        } else {
            line.store(isa, sums);
        }
    });
    Ok(())
}
