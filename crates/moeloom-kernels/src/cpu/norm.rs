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
    let normalize = |values: &mut [f32]| {
        let squares = match job.kind {
            NormKind::Exact { .. } => exact_dot::<f32>(isa, values, values),
            NormKind::Head { .. } => vectorized!(isa, dot(values, values)),
        };
        let scale = (squares / width as f32 + job.eps).sqrt().recip();
        vectorized!(
            isa,
            for (value, weight) in values.iter_mut().zip(weight) {
                *value = *value * scale * weight;
            }
        )
    };
    let cost = 2 * width + 128;

    if let NormKind::Exact { residual: Some(residual) } = job.kind {
        let add = |sums: &mut [f32], residual: &mut LineMut<'_>, values: &mut [f32]| {
            residual.load(isa, values);
            vectorized!(isa, sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += value));
            residual.store(isa, sums);
            residual.load(isa, sums);
        };
        for_each_row(
            [output, Output::new(residual)?],
            cost,
            2 * width,
            |row, [mut line, mut residual], scratch| {
                let (values, spare) = scratch.split_at_mut(width);
                source.load(isa, row, &mut line, values);
                add(values, &mut residual, spare);
                normalize(values);
                line.store(isa, values);
            },
        );
        return Ok(());
    }

    let gate = if let NormKind::Head { gate: Some(gate) } = job.kind {
        Some(Input::new(gate)?)
    } else {
        None
    };
    for_each_row([output], cost, 2 * width, |row, [mut line], scratch| {
        let (values, spare) = scratch.split_at_mut(width);
        source.load(isa, row, &mut line, values);
        normalize(values);
        if let Some(gate) = &gate {
            let gate = gate.row(row).widened(isa, spare);
            vectorized!(
                isa,
                for (value, &gate) in values.iter_mut().zip(gate) {
                    *value *= silu(gate);
                }
            )
        }
        line.store(isa, values);
    });
    Ok(())
}
