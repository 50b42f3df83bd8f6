//! Matrix products. Each form names its operands and its epilogue, and shares everything else.
//!
//! [`product`] picks the arithmetic, [`schedule`] cuts it into tasks, [`block`] runs one, [`pack`]
//! lays out its operands and [`tile`] multiplies them. Every sum walks its depth in one order, so a
//! row's bits depend on neither the batch, the threads nor the layout of the weights.

pub(super) mod block;
pub(super) mod lanes;
mod lookahead;
mod operands;
pub(super) mod pack;
mod product;
mod schedule;
mod swiglu;
mod tile;
mod weights;

use moeloom_core::{Result, Tuning};
pub(crate) use swiglu::{swiglu, swiglu_backward, swiglu_backward_scratch};

use self::{
    block::{Arithmetic, Block},
    operands::{Rows, group_rows},
    pack::Factor,
    product::{Product, Sides},
    schedule::{Cuts, Task, for_each_task},
};
use super::{Isa, lines::Output, vectorized};
use crate::gemm::{Projection, WeightGradient};

pub(crate) fn project(tuning: Tuning, job: Projection<'_>) -> Result<()> {
    let sides = Sides::Continued(job.weights, job.more_weights);
    let product = Product::new(tuning, job.packing, job.input, sides, job.transposed)?;
    let (isa, output) = (Isa::new(tuning), Output::new(job.output)?);
    let slots =
        job.packing.filter(|_| job.output_by_slot).map(|packing| packing.row_slots().host::<u32>());
    let slots = slots.transpose()?;

    product.for_each_task(&|task, multiply| {
        let columns = &task.columns;
        multiply(&mut |row, sums| {
            let row = slots.as_ref().map_or(row, |slots| slots[row] as usize);
            // SAFETY: tasks do not overlap, and each row has a slot of its own.
            let mut line = unsafe { output.part(row, columns.start, columns.len()) };
            line.store(isa, &sums[..columns.len()]);
        });
    })
}

/// The CPU fills its cores by cutting the output, so a dense product has no partial sums.
pub(crate) fn dense_partials(_: Tuning, _rows: usize, _shape: [usize; 2]) -> usize {
    0
}

pub(crate) fn weight_gradient(tuning: Tuning, job: WeightGradient<'_>) -> Result<()> {
    let isa = Isa::new(tuning);
    let arithmetic = Arithmetic::new(isa, job.left.values.dtype());
    let (left, right) = (Rows::new(job.left, job.packing)?, Rows::new(job.right, job.packing)?);
    let (output, [_, height, width]) = (Output::new(job.output)?, job.output.dims("output")?);
    let groups = group_rows(job.packing, job.left.values)?.into_iter().enumerate();
    let wholes = groups
        .filter(|(_, rows)| !(job.accumulate && rows.is_empty()))
        .map(|(group, depth)| Task { group, rows: 0..height, columns: 0..width, depth });

    for_each_task(
        arithmetic,
        Cuts::new(1, false),
        wholes,
        &|Task { group, rows, columns, depth }| {
            let left = Factor { along_depth: false, at: &|column, row| left.at(row, column) };
            let right = &[Factor { along_depth: false, at: &|column, row| right.at(row, column) }];
            let block = Block { left, right, rows, columns: columns.clone(), depth: &[depth] };
            block.multiply(arithmetic, &mut |row, sums| {
                // SAFETY: tasks do not overlap.
                let mut line =
                    unsafe { output.part(group * height + row, columns.start, columns.len()) };
                if job.accumulate {
                    vectorized!(
                        isa,
                        for (total, sum) in line.as_slice::<f32>().iter_mut().zip(sums) {
                            *total += *sum;
                        }
                    )
                } else {
                    line.store(isa, &sums[..columns.len()]);
                }
            });
        },
    );
    Ok(())
}
