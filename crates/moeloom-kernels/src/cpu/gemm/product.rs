//! Packed rows times their groups' weights, in whichever arithmetic suits the weights.
//!
//! 16-bit rows meet weights in an integer format as 8-bit integers. Any other quantised weights are
//! rounded to the dtype a task at a time, and give the bits that plain ones would.

use std::{cell::RefCell, ops::Range};

use moeloom_core::{DType, Quantization, Result, Tensor, Tuning, WeightsRef};
use smallvec::SmallVec;

use super::{
    block::{Arithmetic, Block, aligned},
    operands::{Rows, group_rows},
    pack::{Factor, PANEL},
    schedule::{Cuts, Task, for_each_task},
    weights::{Weights, Window},
};
use crate::{
    cpu::{
        Isa,
        quantized::{
            Part,
            activations::{ByteRows, quantize},
            product,
        },
    },
    gemm::{Operand, is_dense_along},
    packing::Packing,
};

/// Rows in a task of 8-bit activations, which stay in a second-level cache together with their sums.
const BYTE_ROWS: usize = 288;
/// The most words that a thread keeps between tasks, in each of its buffers.
const MOST_KEPT: usize = 1 << 22;

thread_local! {
    /// Decoded weights, or sums. Allocating them for each task would cost more than a small one.
    static BUFFERS: RefCell<[Vec<u32>; 2]> = RefCell::default();
}

/// Takes a row and its sums, as in [`Block::multiply`].
pub(super) type Epilogue<'a> = dyn FnMut(usize, &mut [f32]) + 'a;
/// Calls an epilogue with each row of a task.
pub(super) type Multiply<'a> = dyn Fn(&mut Epilogue<'_>) + 'a;

/// The weights of a product.
#[derive(Clone, Copy)]
pub(super) enum Sides<'a> {
    /// One right side, which more weights may continue along the depth.
    Continued(WeightsRef<'a>, Option<WeightsRef<'a>>),
    /// Two right sides of one shape, which an epilogue needs together.
    Pair(WeightsRef<'a>, WeightsRef<'a>),
}

pub(super) struct Product<'a> {
    arithmetic: Arithmetic,
    dtype: DType,
    groups: Vec<Range<usize>>,
    input: Rows<'a>,
    /// The input's rows in 8 bits, if that is how it is multiplied.
    bytes: Option<Tensor>,
    weights: SmallVec<[Weights<'a>; 2]>,
    cuts: Cuts,
    /// The axis of the weights that gives the output's columns, and the one that is read along.
    feature_axis: usize,
    dense_axis: usize,
    features: usize,
    depth: usize,
    /// The depth of the first weights.
    join: usize,
    /// Whether each side is one matrix `[N,K]`, with some depth.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    is_forward: bool,
}

impl<'a> Product<'a> {
    /// The weights are `[G,N,K]`, or `[G,K,N]` if `transposed`.
    pub(super) fn new(
        tuning: Tuning,
        packing: Option<&'a Packing>,
        input: Operand<'a>,
        sides: Sides<'a>,
        transposed: bool,
    ) -> Result<Self> {
        let (first, second, sides) = match sides {
            Sides::Continued(first, more) => (first, more, 1),
            Sides::Pair(first, second) => (first, Some(second), 2),
        };
        let all = || std::iter::once(first).chain(second);
        let (isa, dtype, [height, depth]) =
            (Isa::new(tuning), input.values.dtype(), input.values.dims("input")?);
        let [feature_axis, depth_axis] = if transposed { [2, 1] } else { [1, 2] };
        let along_depth = all().all(|weights| is_dense_along(weights, depth_axis));
        let (features, join) = (first.shape()[feature_axis], first.shape()[depth_axis]);
        let groups = group_rows(packing, input.values)?;

        let is_integer = |weights: WeightsRef<'_>| {
            weights.format().is_some_and(|format| format != Quantization::Fp8)
        };
        let is_forward = !transposed && depth > 0 && all().count() == sides;
        let in_bytes = is_forward && dtype != DType::F32 && all().all(is_integer);
        let real_rows =
            if input.by_token { height } else { groups.last().map_or(0, |last| last.end) };
        let mut cuts = Cuts::new(sides, along_depth);
        if in_bytes {
            cuts.most_rows = BYTE_ROWS;
        } else if all().any(|weights| weights.format().is_some()) {
            // Decoded weights should stay in the cache. Across the depth they come in whole blocks.
            cuts.most_columns = if transposed { 4 * PANEL } else { 2 * PANEL / sides };
        }
        Ok(Self {
            arithmetic: Arithmetic::new(isa, dtype),
            dtype,
            input: Rows::new(input, packing)?,
            bytes: in_bytes.then(|| quantize(isa, input.values, real_rows)).transpose()?,
            weights: all().map(Weights::new).collect::<Result<_>>()?,
            dense_axis: if along_depth { depth_axis } else { feature_axis },
            groups,
            cuts,
            feature_axis,
            features,
            depth,
            join,
            is_forward,
        })
    }

    /// Calls `run` on tasks that cover the output once, with the function that multiplies each.
    /// Their columns start on a [`PANEL`].
    pub(super) fn for_each_task(&self, run: &(dyn Fn(&Task, &Multiply<'_>) + Sync)) -> Result<()> {
        let bytes = self.bytes.as_ref().map(ByteRows::new).transpose()?;
        let whole =
            |(group, rows)| Task { group, rows, columns: 0..self.features, depth: 0..self.depth };
        let wholes = self.groups.iter().cloned().enumerate().map(whole);
        for_each_task(self.arithmetic, self.cuts, wholes, &|task| {
            run(&task, &|epilogue| {
                BUFFERS.with_borrow_mut(|buffers| {
                    match &bytes {
                        Some(bytes) => self.multiply_bytes(&task, bytes, &mut buffers[0], epilogue),
                        #[cfg(target_arch = "x86_64")]
                        None if self.suits_fp8_pairs(&task) => {
                            self.multiply_fp8_pairs(&task, &mut buffers[0], epilogue)
                        }
                        None => self.multiply_floats(&task, buffers, epilogue),
                    }
                    for buffer in buffers.iter_mut().filter(|buffer| buffer.len() > MOST_KEPT) {
                        *buffer = Vec::new();
                    }
                })
            });
        });
        Ok(())
    }

    fn multiply_bytes(
        &self,
        task: &Task,
        bytes: &ByteRows<'_>,
        buffer: &mut Vec<u32>,
        epilogue: &mut Epilogue<'_>,
    ) {
        let rows: SmallVec<[_; 8]> =
            task.rows.clone().map(|row| bytes.row(self.input.source(row))).collect();
        self.multiply_stored(task, buffer, epilogue, &|part| {
            product::multiply(self.arithmetic.isa, &rows, part)
        });
    }

    /// Whether a task is too short to repay decoding FP8 weights into memory, and need not.
    #[cfg(target_arch = "x86_64")]
    fn suits_fp8_pairs(&self, task: &Task) -> bool {
        let is_fp8 = |weights: &Weights<'_>| {
            weights.quantized().is_some_and(|stored| stored.format() == Quantization::Fp8)
        };
        self.arithmetic.paired
            && task.rows.len() <= super::lanes::TILE_ROWS
            && self.is_forward
            && self.depth.is_multiple_of(32)
            && self.weights.iter().all(is_fp8)
    }

    #[cfg(target_arch = "x86_64")]
    fn multiply_fp8_pairs(&self, task: &Task, buffer: &mut Vec<u32>, epilogue: &mut Epilogue<'_>) {
        let rows: SmallVec<[_; 8]> =
            task.rows.clone().map(|row| self.input.at(row, 0).dense_bytes(self.depth)).collect();
        let (isa, block_depth) = (self.arithmetic.isa, self.arithmetic.block_depth());
        self.multiply_stored(task, buffer, epilogue, &|part| {
            crate::cpu::quantized::fp8_pairs::multiply(isa, &rows, block_depth, part)
        });
    }

    /// Runs a `kernel` that reads quantised weights as they are stored, on each side.
    fn multiply_stored(
        &self,
        Task { group, rows, columns, .. }: &Task,
        buffer: &mut Vec<u32>,
        epilogue: &mut Epilogue<'_>,
        kernel: &dyn Fn(Part<'_>),
    ) {
        let side_width = columns.len().next_multiple_of(PANEL);
        // The odd cache line keeps neighbouring rows out of each other's sets.
        let (used, pitch) = (self.cuts.sides * side_width, self.cuts.sides * side_width + 16);
        let sums: &mut [f32] = bytemuck::cast_slice_mut(aligned(buffer, rows.len() * pitch));
        for (side, stored) in self.weights.iter().filter_map(Weights::quantized).enumerate() {
            let (weights, sums) = (stored.matrix(*group), &mut sums[side * side_width..]);
            kernel(Part { weights, columns: columns.clone(), sums, pitch });
        }
        rows.clone()
            .zip(sums.chunks_mut(pitch))
            .for_each(|(row, sums)| epilogue(row, &mut sums[..used]));
    }

    fn multiply_floats(
        &self,
        Task { group, rows, columns, .. }: &Task,
        buffers: &mut [Vec<u32>; 2],
        epilogue: &mut Epilogue<'_>,
    ) {
        let (format, features) = ((self.arithmetic.isa, self.dtype), self.feature_axis);
        let windows: SmallVec<[Window<'_>; 2]> = (self.weights.iter().zip(buffers))
            .map(|(weights, buffer)| {
                weights.window(format, *group, (features, columns.clone()), buffer)
            })
            .collect();
        let at = |side: usize, column: usize, depth: usize| {
            let (side, depth) =
                depth.checked_sub(self.join).map_or((side, depth), |rest| (1, rest));
            let index = if features == 1 { [column, depth] } else { [depth, column] };
            windows[side].line(index, self.dense_axis)
        };
        let (along_depth, depth) = (self.cuts.along_depth, self.depth);
        let seam = if along_depth { self.join } else { depth };
        let right = [
            Factor { along_depth, at: &|column, depth| at(0, column, depth) },
            Factor { along_depth, at: &|column, depth| at(1, column, depth) },
        ];
        let block = Block {
            left: Factor { along_depth: true, at: &|row, depth| self.input.at(row, depth) },
            right: &right[..self.cuts.sides],
            rows: rows.clone(),
            columns: columns.clone(),
            depth: &[0..seam, seam..depth],
        };
        block.multiply(self.arithmetic, epilogue);
    }
}
