//! The stable sort of slots by expert, which lays out the packed rows.

use moeloom_core::{Carver, DType, Device, Error, Result, Tensor};

use crate::{expect, routing::check_limits};

/// In a [`Packing`]: a slot with no row, or a padding row with no slot.
pub const NONE: u32 = u32::MAX;

/// Where each slot (`token * k + choice`) sits among the packed rows.
///
/// Rows are ordered by expert, then by slot. Rows from the last offset on are padding. Only [`pack`]
/// makes one, so kernels trust its indices. All of its tensors are contiguous u32.
#[derive(Clone, Debug)]
pub struct Packing(PackingBuffers);

/// Memory for a [`Packing`], and for making it.
#[derive(Clone, Debug)]
pub struct PackingBuffers {
    pub(crate) tokens: usize,
    pub(crate) top_k: usize,
    pub(crate) experts: usize,
    pub(crate) offsets: Tensor,
    pub(crate) slot_rows: Tensor,
    pub(crate) row_slots: Tensor,
    pub(crate) row_tokens: Tensor,
    pub(crate) row_experts: Tensor,
    /// u32, of the backend's `scratch_words`.
    pub(crate) scratch: Tensor,
    /// Whether the memory is the packing's own, and so can be frozen.
    owned: bool,
}

impl PackingBuffers {
    /// Buffers in a workspace, for a packing that does not outlive the call.
    pub fn carve(
        carver: &mut Carver<'_>,
        tokens: usize,
        top_k: usize,
        experts: usize,
    ) -> Result<Self> {
        check_limits(experts, top_k)?;
        Error::check_limit("tokens × top_k", tokens as u128 * top_k as u128, u32::MAX as usize)?;
        let slots = tokens * top_k;
        let scratch_words = scratch_words(carver.device(), slots, experts);
        let mut words = |shape: &[usize]| carver.take(shape, DType::U32);
        Ok(Self {
            tokens,
            top_k,
            experts,
            offsets: words(&[experts + 1])?,
            slot_rows: words(&[tokens, top_k])?,
            row_slots: words(&[slots])?,
            row_tokens: words(&[slots])?,
            row_experts: words(&[slots])?,
            scratch: words(&[scratch_words])?,
            owned: false,
        })
    }

    /// Buffers of their own, in one allocation, for a packing that is kept. It becomes read-only.
    pub fn allocate(device: &Device, tokens: usize, top_k: usize, experts: usize) -> Result<Self> {
        let layout = |carver: &mut Carver<'_>| Self::carve(carver, tokens, top_k, experts);
        let bytes = moeloom_core::Workspace::measure(device, layout)?;
        let mut memory = moeloom_core::Workspace::new(bytes, device)?;
        Ok(Self { owned: true, ..layout(&mut memory.carver(device)?)? })
    }
}

fn scratch_words(device: &Device, slots: usize, experts: usize) -> usize {
    on_backend!(device, packing::scratch_words(slots, experts))
}

/// Sorts the slots of `ids` (u32 `[T,k]`). An id of `experts` or more gets no row.
pub fn pack(ids: &Tensor, buffers: PackingBuffers) -> Result<Packing> {
    expect::contiguous("ids", ids, DType::U32, &[buffers.tokens, buffers.top_k])?;
    sort(ids, &buffers)?;
    if buffers.owned {
        buffers.offsets.clone().into_read_only();
    }
    Ok(Packing(buffers))
}

fn sort(ids: &Tensor, buffers: &PackingBuffers) -> Result<()> {
    on_backend!(ids.device(), packing::sort(ids, buffers))
}

impl Packing {
    /// T.
    pub fn tokens(&self) -> usize {
        self.0.tokens
    }

    /// k.
    pub fn top_k(&self) -> usize {
        self.0.top_k
    }

    /// E.
    pub fn experts(&self) -> usize {
        self.0.experts
    }

    /// T·k: the number of slots, and of rows with the padding.
    pub fn rows(&self) -> usize {
        self.0.tokens * self.0.top_k
    }

    /// `[E+1]`: each expert's first row, then the number of real rows.
    pub fn offsets(&self) -> &Tensor {
        &self.0.offsets
    }

    /// `[T,k]`: each slot's row, or [`NONE`].
    pub fn slot_rows(&self) -> &Tensor {
        &self.0.slot_rows
    }

    /// `[T·k]`: each row's slot, or [`NONE`] for padding.
    pub fn row_slots(&self) -> &Tensor {
        &self.0.row_slots
    }

    /// `[T·k]`: each row's token, or [`NONE`] for padding.
    pub fn row_tokens(&self) -> &Tensor {
        &self.0.row_tokens
    }

    /// `[T·k]`: each row's expert, or [`NONE`] for padding.
    pub fn row_experts(&self) -> &Tensor {
        &self.0.row_experts
    }
}
