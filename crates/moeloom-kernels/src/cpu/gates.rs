//! Sigmoid gates, and the controls of the delta rule.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output, Source},
    math::{sigmoid, softplus},
    parallel::for_each_row,
    vectorized,
};
use crate::gates::{DeltaControls, Gate};

pub(crate) fn sigmoid_gate(
    tuning: Tuning,
    input: &Tensor,
    gate: Gate<'_>,
    output: &Tensor,
) -> Result<()> {
    let (isa, [_, heads, width]) = (Isa::new(tuning), input.dims("x")?);
    let (Gate::ByToken(logits) | Gate::ByElement(logits)) = gate;
    let (source, logits) = (Source::new(input, output)?, Input::new(logits)?);
    for_each_row([Output::new(output)?], 2 * width + 64, 2 * width, |row, [mut line], scratch| {
        let (values, spare) = scratch.split_at_mut(width);
        source.load(isa, row, &mut line, values);
        if let Gate::ByToken(_) = gate {
            let opening = sigmoid(logits.line([row / heads], 0).widened(isa, &mut spare[..1])[0]);
            vectorized!(isa, values.iter_mut().for_each(|value| *value *= opening));
        } else {
            let logits = logits.row(row).widened(isa, spare);
            vectorized!(
                isa,
                for (value, &logit) in values.iter_mut().zip(logits) {
                    *value *= sigmoid(logit);
                }
            );
        }
        line.store(isa, values);
    });
    Ok(())
}

pub(crate) fn delta_controls(tuning: Tuning, job: DeltaControls<'_>) -> Result<()> {
    let (isa, heads) = (Isa::new(tuning), job.a.shape()[1]);
    let (a, b) = (Input::new(job.a)?, Input::new(job.b)?);
    let parameters = [Input::new(job.ssm_a)?, Input::new(job.dt_bias)?];
    let [ssm_a, dt_bias] = parameters.each_ref().map(|parameter| parameter.row_values(isa, 0));
    let outputs = [Output::new(job.log_decay)?, Output::new(job.beta)?];
    for_each_row(outputs, 8 * heads + 128, 0, |token, [mut log_decay, mut beta], _| {
        let (log_decay, beta) = (log_decay.as_slice::<f32>(), beta.as_slice::<f32>());
        a.row(token).load(isa, log_decay);
        b.row(token).load(isa, beta);
        vectorized!(isa, {
            for ((value, ssm_a), dt_bias) in log_decay.iter_mut().zip(&ssm_a).zip(&dt_bias) {
                *value = ssm_a * softplus(*value + dt_bias);
            }
            for value in beta.iter_mut() {
                *value = sigmoid(*value);
            }
        })
    });
    Ok(())
}
