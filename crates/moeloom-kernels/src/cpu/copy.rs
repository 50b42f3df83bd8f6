//! Copies between layouts and floating-point types.

use std::cmp::Reverse;

use moeloom_core::{MAX_DIMENSION, Result, Tensor, Tuning};

use super::{
    Isa,
    lines::{Input, Output},
    parallel::{for_each_range, for_each_row},
};

/// The most elements copied at a time, which stay in the first-level cache while they convert.
const SEGMENT: usize = 2048;
/// The side of the squares in which a transposition is copied, to use whole cache lines.
const SQUARE: usize = 64;

pub(crate) fn copy(tuning: Tuning, source: &Tensor, target: &Tensor) -> Result<()> {
    let isa = Isa::new(tuning);
    let [source, target] = simplify(source, target)?;
    let (input, output) = (Input::new(&source)?, Output::new(&target)?);
    let (rows, width) = (output.rows(), output.width());
    let transposes = source.strides().last().is_some_and(|&stride| stride > 1);
    let [height, length] = if transposes { [SQUARE; 2] } else { [1, SEGMENT] };
    let across = width.div_ceil(length);
    for_each_range(rows.div_ceil(height) * across, height * length.min(width), &|tiles| {
        let mut values = [0.0; SEGMENT];
        for tile in tiles {
            let (top, start) = (tile / across * height, tile % across * length);
            let length = length.min(width - start);
            for row in top..rows.min(top + height) {
                let from = input.row(row).skip(start);
                // SAFETY: the tiles do not overlap, and each is visited once.
                let mut to = unsafe { output.part(row, start, length) };
                if source.dtype() == target.dtype() {
                    to.copy_from(from);
                } else {
                    to.store(isa, from.widened(isa, &mut values[..length]));
                }
            }
        }
    });
    Ok(())
}

/// One pass, since reading every other half of a row fetches much of the rest too.
pub(crate) fn split(_: Tuning, source: &Tensor, [first, second]: [&Tensor; 2]) -> Result<()> {
    let (input, width) = (Input::new(source)?, first.shape()[2]);
    for_each_row(
        [Output::new(first)?, Output::new(second)?],
        2 * width,
        0,
        |row, [mut first, mut second], _| {
            let both = input.row(row);
            first.copy_from(both);
            second.copy_from(both.skip(width));
        },
    );
    Ok(())
}

/// Views of the same pairs of elements, in the target's memory order with the fewest dimensions.
fn simplify(source: &Tensor, target: &Tensor) -> Result<[Tensor; 2]> {
    let mut axes: Vec<usize> =
        (0..source.shape().len()).filter(|&axis| source.shape()[axis] != 1).collect();
    axes.sort_by_key(|&axis| Reverse(target.strides()[axis]));
    let (mut shape, mut from, mut to) = (vec![1], vec![1], vec![1]);
    for axis in axes {
        let (extent, last) = (source.shape()[axis], shape.len() - 1);
        let steps = [source.strides()[axis], target.strides()[axis]];
        let continues = [from[last], to[last]] == steps.map(|step| step.saturating_mul(extent));
        if shape[last] == 1 || (continues && shape[last] * extent <= MAX_DIMENSION) {
            (shape[last], from[last], to[last]) = (shape[last] * extent, steps[0], steps[1]);
        } else {
            shape.push(extent);
            from.push(steps[0]);
            to.push(steps[1]);
        }
    }
    Ok([source.as_strided(&shape, &from, 0)?, target.as_strided(&shape, &to, 0)?])
}
