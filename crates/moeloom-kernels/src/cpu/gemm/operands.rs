//! The groups, rows and weights of a product, borrowed from its tensors.

use std::ops::Range;

use moeloom_core::{HostSlice, Result, Tensor};

use super::schedule::Task;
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

/// A task for each group's rows times its weights.
pub(super) fn projections(
    packing: Option<&Packing>,
    input: Operand<'_>,
    columns: usize,
) -> Result<impl Iterator<Item = Task> + use<>> {
    let (groups, depth) = (group_rows(packing, input.values)?, input.values.shape()[1]);
    let task = move |(group, rows)| Task { group, rows, columns: 0..columns, depth: 0..depth };
    Ok(groups.into_iter().enumerate().map(task))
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

/// Weights `[G,N,K]`.
pub(super) struct Weights<'a> {
    values: Input<'a>,
    /// Whether they are read along K, and not along N.
    pub along_depth: bool,
}

impl<'a> Weights<'a> {
    /// Reads them along a dimension in which `partner` is dense too.
    pub(super) fn new(weights: &'a Tensor, partner: &Tensor) -> Result<Self> {
        let along_depth = weights.is_dense_along(2) && partner.is_dense_along(2);
        Ok(Self { values: Input::new(weights)?, along_depth })
    }

    #[inline]
    pub(super) fn at(&self, group: usize, column: usize, depth: usize) -> Line<'_> {
        self.values.line([group, column, depth], 1 + usize::from(self.along_depth))
    }
}
