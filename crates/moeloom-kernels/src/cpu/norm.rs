//! RMS norms, a row at a time.

use moeloom_core::{Result, Tuning};

use super::{
    Isa,
    lines::{Input, LineMut, Output, Source},
    math::{dot, silu},
    matvec::exact_dot,
    parallel::for_each_row,
    vectorized,
};
use crate::norm::{Norm, NormKind};

pub(crate) fn norm(tuning: Tuning, job: Norm<'_>) -> Result<()> {
    let (isa, width) = (Isa::new(tuning), job.input.shape()[2]);
    let (source, output) = (Source::new(job.input, job.output)?, Output::new(job.output)?);
    let weight = Input::new(job.weight)?;
    let mut widened = vec![0.0; width];
    let weight = weight.row(0).widened(isa, &mut widened);
    let scale_of = |values: &[f32]| {
        let squares = match job.kind {
            NormKind::Exact { .. } => exact_dot::<f32>(isa, values, values),
            NormKind::Head { .. } => vectorized!(isa, dot(values, values)),
        };
        (squares / width as f32 + job.eps).sqrt().recip()
    };
    let normalize = |values: &[f32], line: &mut LineMut<'_>| {
        let scale = scale_of(values);
        line.store_each(isa, values, weight, move |value, weight| value * scale * weight);
    };
    let cost = 2 * width + 128;

    match job.kind {
        NormKind::Exact { residual: Some(residual) } => {
            let outputs = [output, Output::new(residual)?];
            for_each_row(outputs, cost, 2 * width, |row, [mut line, mut residual], scratch| {
                let (values, sums) = scratch.split_at_mut(width);
                residual.load(isa, sums);
                residual.store_each(
                    isa,
                    sums,
                    source.widened(isa, row, &mut line, values),
                    |sum, value| sum + value,
                );
                residual.load(isa, sums);
                normalize(sums, &mut line);
            });
        }
        NormKind::Head { gate: Some(gate) } => {
            let gate = Input::new(gate)?;
            for_each_row([output], cost, 2 * width, |row, [mut line], scratch| {
                let (values, factors) = scratch.split_at_mut(width);
                let values = source.widened(isa, row, &mut line, values);
                let scale = scale_of(values);
                gate.row(row).load(isa, factors);
                vectorized!(
                    isa,
                    for (factor, weight) in factors.iter_mut().zip(weight) {
                        *factor = weight * silu(*factor);
                    }
                );
                line.store_each(isa, values, factors, move |value, factor| value * scale * factor);
            });
        }
        _ => for_each_row([output], cost, width, |row, [mut line], scratch| {
            normalize(source.widened(isa, row, &mut line, scratch), &mut line);
        }),
    }
    Ok(())
}
