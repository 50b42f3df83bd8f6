//! Expert ids when the experts are spread over ranks.

use std::ops::Range;

use moeloom_core::{DType, Error, Result, Tensor};

use crate::{expect, routing::check_limits};

/// Experts dealt to ranks in order, in shares that differ by at most one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding {
    pub(crate) experts: usize,
    pub(crate) ranks: usize,
}

impl Sharding {
    /// Every rank must get an expert.
    pub fn new(experts: usize, ranks: usize) -> Result<Self> {
        check_limits(experts, 1)?;
        if !(1..=experts).contains(&ranks) {
            return Err(Error::invalid("ranks", format!("1 to the {experts} experts"), ranks));
        }
        Ok(Self { experts, ranks })
    }

    /// The experts of `rank`: none, for a rank out of range.
    pub fn experts_of(&self, rank: usize) -> Range<usize> {
        let first = |rank: usize| rank.min(self.ranks) * self.experts / self.ranks;
        first(rank)..first(rank.saturating_add(1))
    }

    /// Lists the ranks that hold each token's `ids` (u32 `[T,k]`), each once, then `u32::MAX`.
    ///
    /// `output` is u32 `[T, min(k, ranks)]`.
    pub fn destinations(self, ids: &Tensor, output: &Tensor) -> Result<()> {
        let [tokens, top_k] = self.check_ids(ids)?;
        expect::contiguous("output", output, DType::U32, &[tokens, top_k.min(self.ranks)])?;
        on_backend!(ids.device(), sharding::destinations(self, ids, output))
    }

    /// Turns `ids` into ids among the experts of `rank`, and the others into `u32::MAX`.
    pub fn localize(self, rank: usize, ids: &Tensor, output: &Tensor) -> Result<()> {
        expect::contiguous("output", output, DType::U32, &self.check_ids(ids)?)?;
        Error::check_limit("the rank", rank as u128, self.ranks - 1)?;
        on_backend!(ids.device(), sharding::localize(self, rank, ids, output))
    }

    fn check_ids(&self, ids: &Tensor) -> Result<[usize; 2]> {
        let shape = ids.dims("ids")?;
        check_limits(self.experts, shape[1])?;
        expect::contiguous("ids", ids, DType::U32, &shape).map(|()| shape)
    }
}
