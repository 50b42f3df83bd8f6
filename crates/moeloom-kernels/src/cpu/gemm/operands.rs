//! The groups and rows of a product, borrowed from its tensors.

use std::ops::Range;

use moeloom_core::{HostSlice, Result, Tensor};

use crate::{
    cpu::lines::{Input, Line},
    gemm::Operand,
    packing::Packing,
};

/// Each group's range of packed rows. With no packing, `dense` is the one group.
pub(super) fn group_rows(packing: Option<&Packing>, dense: &Tensor) -> Result<Vec<Range<usize>>> {
    let offsets = match packing {
        Some(packing) => packing.offsets().to_vec::<u32>()?,
        None => vec![0, dense.shape()[0] as u32],
    };
    Ok(offsets.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
}

/// A matrix as packed rows.
pub(super) struct Rows<'a> {
    values: Input<'a>,
    tokens: Option<HostSlice<'a, u32>>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(operand: Operand<'a>, packing: Option<&'a Packing>) -> Result<Self> {
        let tokens =
            packing.filter(|_| operand.by_token).map(|packing| packing.row_tokens().host());
        Ok(Self { values: Input::new(operand.values)?, tokens: tokens.transpose()? })
    }

    #[inline]
    pub(super) fn at(&self, row: usize, column: usize) -> Line<'_> {
        self.values.line([self.source(row), column], 1)
    }

    /// The row of the matrix that a packed row reads.
    #[inline]
    pub(super) fn source(&self, row: usize) -> usize {
        self.tokens.as_ref().map_or(row, |tokens| tokens[row] as usize)
    }
}
