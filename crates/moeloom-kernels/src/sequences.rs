//! Sequences packed one after another along the tokens, each with a state of its own.

use std::ops::Range;

use moeloom_core::{DType, Error, Result, Tensor};

use crate::expect;

/// The most sequences that `cu_seqlens` can describe. On a GPU every block checks all of it.
pub const MAX_SEQUENCES: usize = 16_384;

/// Where each sequence starts.
#[derive(Clone, Copy, Debug)]
pub struct Sequences<'a> {
    pub(crate) cu_seqlens: Option<&'a Tensor>,
    pub(crate) count: usize,
    pub(crate) tokens: usize,
}

impl<'a> Sequences<'a> {
    /// `count` sequences of `tokens` tokens in all, of equal length unless `cu_seqlens` is given.
    ///
    /// `cu_seqlens` is contiguous i32 or u32 `[count + 1]`, rising from 0 to `tokens`. Other values
    /// are an error on the CPU; on a GPU they give NaN outputs. Either way no state changes.
    pub fn new(tokens: usize, count: usize, cu_seqlens: Option<&'a Tensor>) -> Result<Self> {
        if let Some(bounds) = cu_seqlens {
            if !matches!(bounds.dtype(), DType::I32 | DType::U32) {
                return Err(Error::dtype("cu_seqlens", "i32 or u32", bounds.dtype()));
            }
            Error::check_limit("the number of packed sequences", count as u128, MAX_SEQUENCES)?;
            expect::contiguous("cu_seqlens", bounds, bounds.dtype(), &[count + 1])?;
        }
        if (cu_seqlens.is_none() || count == 0) && !tokens.is_multiple_of(count) {
            let expected = format!("a number of states that divides the {tokens} tokens");
            return Err(Error::invalid("state", expected, format!("{count} states")));
        }
        Ok(Self { cu_seqlens, count, tokens })
    }

    /// Each sequence's tokens, for a call on the CPU.
    pub(crate) fn ranges(&self) -> Result<Vec<Range<usize>>> {
        let Some(bounds) = self.cu_seqlens else {
            let length = self.tokens / self.count.max(1);
            return Ok((0..self.count).map(|index| index * length..(index + 1) * length).collect());
        };
        let bytes = bounds.host_bytes()?;
        let bounds: &[u32] = bytemuck::cast_slice(&bytes);
        if bounds[0] != 0 || bounds[self.count] as usize != self.tokens || !bounds.is_sorted() {
            let expected = format!("values that rise from 0 to {}", self.tokens);
            let shown = &bounds[..bounds.len().min(16)];
            let more = if shown.len() < bounds.len() { " and more" } else { "" };
            return Err(Error::invalid("cu_seqlens", expected, format!("{shown:?}{more}")));
        }
        Ok(bounds.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
    }
}

/// Mirrors `Sequences` of `common/sequences.cuh`.
#[cfg(feature = "cuda")]
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DeviceSequences {
    cu_seqlens: u64,
    count: u32,
    tokens: u32,
}

#[cfg(feature = "cuda")]
impl<'a> Sequences<'a> {
    pub(crate) fn on_gpu(
        &self,
        access: &mut moeloom_core::cuda::Access<'a>,
    ) -> Result<DeviceSequences> {
        let cu_seqlens = access.read_optional(self.cu_seqlens)?;
        Ok(DeviceSequences { cu_seqlens, count: self.count as u32, tokens: self.tokens as u32 })
    }
}
