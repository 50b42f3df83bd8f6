//! The products whose epilogues are SwiGLU and its derivative.

use moeloom_core::{Result, Tuning};

use super::{
    block::{Arithmetic, Block},
    operands::{Rows, Weights, projections},
    pack::{Factor, PANEL},
    schedule::{Task, for_each_task},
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
    let (isa, dtype, packing) = (Isa::new(tuning), job.gate.dtype(), Some(job.packing));
    let arithmetic = Arithmetic::new(isa, dtype);
    let (gate, up) = (Weights::new(job.gate, job.up)?, Weights::new(job.up, job.gate)?);
    let (input, activations) = (Rows::new(job.input, packing)?, Output::new(job.activations)?);
    let saved = job.pre_activations.map(Output::new).transpose()?;
    let (width, along_depth) = (activations.width(), gate.along_depth);

    for_each_task(arithmetic, (2, along_depth), projections(packing, job.input, width)?, &|task| {
        let Task { group, rows, columns, depth } = task;
        let (start, count) = (columns.start, columns.len());
        let left = Factor { along_depth: true, at: &|row, depth| input.at(row, depth) };
        let right = &[
            Factor { along_depth, at: &|column, depth| gate.at(group, column, depth) },
            Factor { along_depth, at: &|column, depth| up.at(group, column, depth) },
        ];
        Block { left, right, rows, columns, depth: &[depth] }.multiply(arithmetic, &mut |row, sums| {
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
    });
    Ok(())
}

/// Each row's ⟨G, A⟩ over each panel. Fixed panels keep the total's bits free of the tasks' sizes.
pub(crate) fn swiglu_backward_scratch(_: Tuning, rows: usize, width: usize) -> [usize; 2] {
    [rows, width.div_ceil(PANEL)]
}

pub(crate) fn swiglu_backward(tuning: Tuning, job: SwiGluBackward<'_>) -> Result<()> {
    differentiate(Isa::new(tuning), job)?;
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

fn differentiate(isa: Isa, job: SwiGluBackward<'_>) -> Result<()> {
    let (packing, width) = (Some(job.packing), job.down_transposed.shape()[1]);
    let arithmetic = Arithmetic::new(isa, job.down_transposed.dtype());
    let (grad, down) =
        (Rows::new(job.grad, packing)?, Weights::new(job.down_transposed, job.down_transposed)?);
    let (saved, grad_saved) =
        (Input::new(job.pre_activations)?, Output::new(job.grad_pre_activations)?);
    let (weights, row_slots) = (job.weights.host::<f32>()?, job.packing.row_slots().host::<u32>()?);
    let weighted = job.weighted_activations.map(Output::new).transpose()?;
    let partials = Output::new(job.scratch)?;

    for_each_task(
        arithmetic,
        (1, down.along_depth),
        projections(packing, job.grad, width)?,
        &|task| {
            let Task { group, rows, columns, depth } = task;
            let (start, count) = (columns.start, columns.len());
            let [mut gates, mut ups, mut activations] = [(); 3].map(|()| vec![0.0; count]);
            let left = Factor { along_depth: true, at: &|row, depth| grad.at(row, depth) };
            let right = &[Factor {
                along_depth: down.along_depth,
                at: &|column, depth| down.at(group, column, depth),
            }];
            Block { left, right, rows, columns, depth: &[depth] }.multiply(
                arithmetic,
                &mut |row, sums| {
                    // SAFETY: tasks do not overlap, in any output or half of one, and start on a panel.
                    let part =
                        |output, start, count| unsafe { Output::part(output, row, start, count) };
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
                },
            );
        },
    );
    Ok(())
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
