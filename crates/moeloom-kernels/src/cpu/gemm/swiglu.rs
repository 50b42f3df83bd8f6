//! The products whose epilogues are SwiGLU and its derivative.

use moeloom_core::{Result, Tuning};

use super::{
    pack::PANEL,
    product::{Product, Sides},
};
use crate::{
    cpu::{
        Isa,
        convert::{Format, with_format},
        lines::{Input, Output},
        math::{dot, silu},
        parallel::for_each_row,
        slopes, vectorized,
    },
    gemm::{SwiGlu, SwiGluBackward},
    packing::NONE,
};

pub(crate) fn swiglu(tuning: Tuning, job: SwiGlu<'_>) -> Result<()> {
    let (isa, dtype) = (Isa::new(tuning), job.input.values.dtype());
    let sides = Sides::Pair(job.gate, job.up);
    let product = Product::new(tuning, Some(job.packing), job.input, sides, false)?;
    let (activations, saved) =
        (Output::new(job.activations)?, job.pre_activations.map(Output::new).transpose()?);
    let width = activations.width();

    product.for_each_task(&|task, multiply| {
        let (start, count) = (task.columns.start, task.columns.len());
        multiply(&mut |row, sums| {
            // SAFETY: tasks do not overlap, in the activations or in either half of the saved rows.
            let store = |output: &Output<'_>, start, values: &[f32]| unsafe {
                output.part(row, start, count).store(isa, &values[..count]);
            };
            let (gates, ups) = sums.split_at_mut(sums.len() / 2);
            if let Some(saved) = &saved {
                store(saved, start, gates);
                store(saved, width + start, ups);
            }
            with_format!(dtype, F => vectorized!(isa, for (gate, &up) in gates.iter_mut().zip(&*ups) {
                *gate = silu(F::widen(F::narrow(*gate))) * F::widen(F::narrow(up));
            }));
            store(&activations, start, gates);
        });
    })
}

/// Each row's ⟨G, A⟩ over each panel. Fixed panels keep the total's bits free of the tasks' sizes.
pub(crate) fn swiglu_backward_scratch(_: Tuning, rows: usize, width: usize) -> [usize; 2] {
    [rows, width.div_ceil(PANEL)]
}

pub(crate) fn swiglu_backward(tuning: Tuning, job: SwiGluBackward<'_>) -> Result<()> {
    differentiate(tuning, job)?;
    let Some(grad_weights) = job.grad_weights else { return Ok(()) };
    let (slot_rows, partials) =
        (job.packing.slot_rows().host::<u32>()?, job.scratch.host::<f32>()?);
    let (top_k, panels) = (job.packing.top_k(), job.scratch.shape()[1]);
    for_each_row([Output::new(grad_weights)?], 8 * top_k * panels, 0, |token, [mut line], _| {
        for (total, &row) in line.as_slice::<f32>().iter_mut().zip(&slot_rows[token * top_k..]) {
            let partials =
                if row == NONE { &[] } else { &partials[row as usize * panels..][..panels] };
            *total = partials.iter().fold(0.0, |total, partial| total + partial);
        }
    });
    Ok(())
}

fn differentiate(tuning: Tuning, job: SwiGluBackward<'_>) -> Result<()> {
    let (isa, width, sides) =
        (Isa::new(tuning), job.down.shape()[2], Sides::Continued(job.down, None));
    let product = Product::new(tuning, Some(job.packing), job.grad, sides, true)?;
    let (saved, grad_saved) =
        (Input::new(job.pre_activations)?, Output::new(job.grad_pre_activations)?);
    let (weights, row_slots) = (job.weights.host::<f32>()?, job.packing.row_slots().host::<u32>()?);
    let weighted = job.weighted_activations.map(Output::new).transpose()?;
    let partials = Output::new(job.scratch)?;

    product.for_each_task(&|task, multiply| {
        let (start, count) = (task.columns.start, task.columns.len());
        let [mut gates, mut ups, mut activations] = [(); 3].map(|()| vec![0.0; count]);
        multiply(&mut |row, sums| {
            // SAFETY: tasks do not overlap, in any output or half of one, and start on a panel.
            let part = |output, start, count| unsafe { Output::part(output, row, start, count) };
            let (weight, sums) = (weights[row_slots[row] as usize], &sums[..count]);
            saved.line([row, start], 1).load(isa, &mut gates);
            saved.line([row, width + start], 1).load(isa, &mut ups);
            let mut partials = part(&partials, start / PANEL, count.div_ceil(PANEL));
            let values = [&mut gates[..], &mut ups[..], &mut activations[..]];
            vectorized!(isa, differentiate_row(weight, sums, values, partials.as_slice()));
            part(&grad_saved, start, count).store(isa, &gates);
            part(&grad_saved, width + start, count).store(isa, &ups);
            if let Some(weighted) = &weighted {
                part(weighted, start, count).store(isa, &activations);
            }
        });
    })
}

/// Replaces `gates` and `ups` by their gradients, and writes the weighted activations.
#[inline(always)]
fn differentiate_row(
    weight: f32,
    grad: &[f32],
    [gates, ups, activations]: [&mut [f32]; 3],
    partials: &mut [f32],
) {
    slopes::differentiate(slopes::swiglu, (weight, grad), [gates, ups, activations]);
    for ((partial, grad), activations) in
        partials.iter_mut().zip(grad.chunks(PANEL)).zip(activations.chunks(PANEL))
    {
        *partial = dot(grad, activations);
    }
    for activation in activations {
        *activation *= weight;
    }
}
