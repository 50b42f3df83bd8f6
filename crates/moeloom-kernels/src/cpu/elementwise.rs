//! Scaled sums and SwiGLU, a row at a time.

use moeloom_core::{Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output, Source},
    math::{sigmoid, silu},
    parallel::for_each_row,
};
use crate::elementwise::Formula;

pub(crate) fn elementwise(
    tuning: Tuning,
    first: &Tensor,
    formula: Formula<'_>,
    output: &Tensor,
) -> Result<()> {
    let (isa, width, [second, logits]) = (Isa::new(tuning), first.shape()[1], formula.partners());
    let (first, second) = (
        Source::new(first, output)?,
        second.map(|second| Source::new(second, output)).transpose()?,
    );
    let logits = logits.map(Input::new).transpose()?;
    for_each_row([Output::new(output)?], 2 * width + 64, 2 * width, |row, [mut line], scratch| {
        let (values, spare) = scratch.split_at_mut(width);
        let a = first.widened(isa, row, &mut line, values);
        let b = second.as_ref().map_or(a, |second| second.widened(isa, row, &mut line, spare));
        match formula {
            Formula::ScaledSum { scale, addend: None } => {
                line.store_each(isa, a, b, move |a, _| a * scale)
            }
            Formula::ScaledSum { scale, .. } => line.store_each(
                isa,
                a,
                b,
                #[inline(always)]
                move |a, b| a.mul_add(scale, b),
            ),
            Formula::SwiGlu { .. } => {
                let opening = logits
                    .as_ref()
                    .map_or(1.0, |logits| sigmoid(logits.row(row).widened(isa, &mut [0.0])[0]));
                line.store_each(
                    isa,
                    a,
                    b,
                    #[inline(always)]
                    move |gate, up| silu(gate) * up * opening,
                );
            }
        }
    });
    Ok(())
}
