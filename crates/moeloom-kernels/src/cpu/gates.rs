//! Sigmoid gates, and the controls of the delta rule.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output, Source},
    math::{sigmoid, softplus},
    parallel::{for_each_range, for_each_row},
    vectorized,
};
use crate::gates::{DeltaControls, Gate};

/// Enough values for several vectors to be in flight at once.
const RUN: usize = 512;

#[inline(always)]
fn gated(value: f32, logit: f32) -> f32 {
    value * sigmoid(logit)
}

pub(crate) fn sigmoid_gate(
    tuning: Tuning,
    input: &Tensor,
    gate: Gate<'_>,
    output: &Tensor,
) -> Result<()> {
    let (isa, [_, heads, width]) = (Isa::new(tuning), input.dims("x")?);
    let (Gate::ByToken(logits) | Gate::ByElement(logits)) = gate;
    let same_dtype = logits.dtype() == input.dtype();
    let (source, logits) = (Source::new(input, output)?, Input::new(logits)?);
    // All at once, since a row would wait for each one's long chain of operations.
    let mut openings = Vec::new();
    if let Gate::ByToken(_) = gate {
        openings = logits.row_values(isa, 0);
        vectorized!(
            isa,
            for opening in &mut openings {
                *opening = sigmoid(*opening);
            }
        );
    }
    for_each_row([Output::new(output)?], 2 * width + 64, 2 * width, |row, [mut line], scratch| {
        let (values, spare) = scratch.split_at_mut(width);
        if let Gate::ByToken(_) = gate {
            let opening = openings[row / heads];
            let scaled = move |value, _| value * opening;
            if let Some(values) = source.row(row) {
                return line.stream_each(isa, values, values, scaled);
            }
            let values = source.widened(isa, row, &mut line, values);
            line.store_each(isa, values, values, scaled);
        } else if let Some(values) = source.row(row).filter(|_| same_dtype) {
            line.stream_each(isa, values, logits.row(row), gated);
        } else {
            let values = source.widened(isa, row, &mut line, values);
            line.store_each(isa, values, logits.row(row).widened(isa, spare), gated);
        }
    });
    Ok(())
}

pub(crate) fn delta_controls(tuning: Tuning, job: DeltaControls<'_>) -> Result<()> {
    let (isa, heads) = (Isa::new(tuning), job.a.shape()[1]);
    let (a, b) = (Input::new(job.a)?, Input::new(job.b)?);
    let parameters = [Input::new(job.ssm_a)?, Input::new(job.dt_bias)?];
    let (log_decay, beta) = (Output::new(job.log_decay)?, Output::new(job.beta)?);
    // A token has few heads, so several tokens are worked on as one run.
    let batch = RUN.div_ceil(heads.max(1)).min(beta.rows()).max(1);
    let [ssm_a, dt_bias] =
        parameters.each_ref().map(|parameter| parameter.row_values(isa, 0).repeat(batch));
    for_each_range(beta.rows(), 16 * heads + 128, &|tokens| {
        let mut run = vec![0.0; batch * heads];
        for first in tokens.clone().step_by(batch) {
            let run = &mut run[..batch.min(tokens.end - first) * heads];
            for (input, output, is_decay) in [(&a, &log_decay, true), (&b, &beta, false)] {
                (first..)
                    .zip(run.chunks_mut(heads))
                    .for_each(|(token, values)| input.row(token).load(isa, values));
                vectorized!(
                    isa,
                    if is_decay {
                        for ((value, ssm_a), dt_bias) in run.iter_mut().zip(&ssm_a).zip(&dt_bias) {
                            *value = ssm_a * softplus(*value + dt_bias);
                        }
                    } else {
                        for value in run.iter_mut() {
                            *value = sigmoid(*value);
                        }
                    }
                );
                for (token, values) in (first..).zip(run.chunks(heads)) {
                    // SAFETY: each token is visited once.
                    unsafe { output.part(token, 0, heads) }.as_slice().copy_from_slice(values);
                }
            }
        }
    });
    Ok(())
}
