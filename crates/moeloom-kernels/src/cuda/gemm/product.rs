//! A product in the terms that both GPU GEMMs share. The `repr(C)` types mirror `kernels-cu/gemm`.

use moeloom_core::{DType, Result, Tensor, cuda::Access};

use crate::{gemm::Operand, packing::Packing};

/// A stack of matrices with dense lines.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stack {
    pub(super) address: u64,
    /// Elements in a line, lines in a matrix, and matrices.
    pub(super) extents: [usize; 3],
    /// Elements between lines, and between matrices.
    pub(super) strides: [usize; 2],
}

impl Stack {
    /// Describes a matrix or a stack of them whose lines are its rows, or its columns if `transposed`.
    pub(super) fn new(address: u64, tensor: &Tensor, transposed: bool) -> Self {
        let from_end = |axis: usize| tensor.shape().len().checked_sub(axis + 1);
        let axes = if transposed { [1, 0, 2] } else { [0, 1, 2] }.map(from_end);
        let extents = axes.map(|axis| axis.map_or(1, |axis| tensor.shape()[axis]));
        // The stride of a lone line or matrix is arbitrary, and must not count as misalignment.
        let stride = |index: usize| match axes[index] {
            Some(axis) if extents[index] > 1 => tensor.strides()[axis],
            _ => extents[0].next_multiple_of(8),
        };
        Self { address, extents, strides: [stride(1), stride(2)] }
    }

    /// The largest power of two, up to 16 bytes, that every line starts on.
    pub(super) fn alignment(&self, dtype: DType) -> usize {
        let [line, matrix] = self.strides.map(|stride| stride * dtype.size());
        1 << (self.address as usize | line | matrix | 16).trailing_zeros()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Epilogue {
    Store,
    StoreF32,
    AddF32,
    SwiGlu,
    SwiGluBackward,
}

impl Epilogue {
    pub(super) fn writes_f32(self) -> bool {
        matches!(self, Self::StoreF32 | Self::AddF32)
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Output {
    pub(super) values: u64,
    pub(super) row_stride: u64,
    pub(super) group_stride: u64,
    pub(super) row_slots: u64,
    pub(super) pre_activations: u64,
    pub(super) weighted_activations: u64,
    pub(super) slot_weights: u64,
    pub(super) dots: u64,
    pub(super) kind: Epilogue,
    pub(super) aligned: u32,
}

impl Output {
    /// An output of `features` for each row of `values`, with nothing beside it.
    pub(super) fn new(kind: Epilogue, values: Stack, dtype: DType, features: usize) -> Self {
        let aligned = values.alignment(dtype) == 16 && (features * dtype.size()).is_multiple_of(16);
        Self {
            values: values.address,
            row_stride: values.strides[0] as u64,
            group_stride: if values.extents[2] > 1 { values.strides[1] as u64 } else { 0 },
            row_slots: 0,
            pre_activations: 0,
            weighted_activations: 0,
            slot_weights: 0,
            dots: 0,
            kind,
            aligned: aligned.into(),
        }
    }

    /// Adds the contiguous tensors that the SwiGLU epilogues use. Either address may be null.
    pub(super) fn with_activations(self, pre_activations: u64, weighted_activations: u64) -> Self {
        let aligned = u32::from((pre_activations | weighted_activations).is_multiple_of(16));
        Self { pre_activations, weighted_activations, aligned: self.aligned & aligned, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Tiling {
    offsets: u64,
    groups: u32,
    packed_rows: u32,
    uniform_rows: u32,
    gradient_rows: u32,
    features: u32,
    tile_rows: u32,
    tile_features: u32,
    band: u32,
}

/// How the packed rows fall into groups.
#[derive(Clone, Copy, Debug)]
pub(super) struct Groups {
    /// The address of the offsets, or null for groups of `uniform_rows`.
    pub(super) offsets: u64,
    pub(super) count: usize,
    pub(super) rows: usize,
    pub(super) uniform_rows: usize,
    /// The address of each row's token if an operand is gathered, and null if not.
    pub(super) row_tokens: u64,
}

impl Groups {
    pub(super) fn read<'a>(
        access: &mut Access<'a>,
        packing: Option<&'a Packing>,
        operand: Operand<'_>,
    ) -> Result<Self> {
        let rows = packing.map_or(operand.values.shape()[0], Packing::rows);
        Ok(Self {
            offsets: access.read_optional(packing.map(Packing::offsets))?,
            count: packing.map_or(1, Packing::experts),
            rows,
            uniform_rows: rows,
            row_tokens: access
                .read_optional(packing.filter(|_| operand.by_token).map(Packing::row_tokens))?,
        })
    }

    /// [`Product::tiling`], from its parts.
    pub(super) fn tiling(
        &self,
        gradient_rows: Option<usize>,
        (features, kind): (usize, Epilogue),
        [tile_rows, weight_rows]: [usize; 2],
        band: usize,
    ) -> (Tiling, usize) {
        let Self { offsets, count, rows, uniform_rows, .. } = *self;
        let tile_features = if kind == Epilogue::SwiGlu { weight_rows / 2 } else { weight_rows };
        let row_tiles = match gradient_rows {
            Some(height) => count * height.div_ceil(tile_rows),
            None => (rows + count.min(rows) * (tile_rows - 1)) / tile_rows,
        };
        let tiling = Tiling {
            offsets,
            groups: count as u32,
            packed_rows: rows as u32,
            uniform_rows: uniform_rows as u32,
            gradient_rows: gradient_rows.unwrap_or(0) as u32,
            features: features as u32,
            tile_rows: tile_rows as u32,
            tile_features: tile_features as u32,
            band: band as u32,
        };
        (tiling, row_tiles.saturating_mul(features.div_ceil(tile_features)))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    /// `transposed` weights have a line for each step of the sum. The second stack is `up` in
    /// SwiGLU, and otherwise continues the sum for `depths[1]` steps.
    Projection {
        input: Stack,
        weights: [Stack; 2],
        transposed: bool,
        depths: [usize; 2],
    },
    Gradient {
        left: Stack,
        right: Stack,
        gathers_right: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    pub(super) dtype: DType,
    pub(super) form: Form,
    pub(super) groups: Groups,
    /// The width of the output; in SwiGLU, of the activations.
    pub(super) features: usize,
    pub(super) output: Output,
}

impl Product {
    pub(super) fn operands(&self) -> [Stack; 3] {
        match self.form {
            Form::Projection { input, weights: [first, second], .. } => [input, first, second],
            Form::Gradient { left, right, .. } => [left, right, right],
        }
    }

    /// The alignment in bytes of every 16-byte chunk that the main loop loads.
    pub(super) fn alignment(&self) -> usize {
        let split = match self.form {
            Form::Projection { depths: [first, second], .. } if second > 0 => {
                first * self.dtype.size()
            }
            _ => 0,
        };
        let operands = self.operands().map(|stack| stack.alignment(self.dtype));
        operands.into_iter().fold(1 << (split | 16).trailing_zeros(), usize::min)
    }

    pub(super) fn output_dtype(&self) -> DType {
        if self.output.kind.writes_f32() { DType::F32 } else { self.dtype }
    }

    /// The rows of each group's matrix in a weight gradient.
    pub(super) fn gradient_rows(&self) -> Option<usize> {
        match self.form {
            Form::Projection { .. } => None,
            Form::Gradient { left, .. } => Some(left.extents[0]),
        }
    }

    /// The tiling for tiles of this size, and a bound on their number.
    pub(super) fn tiling(&self, tile: [usize; 2], band: usize) -> (Tiling, usize) {
        self.groups.tiling(self.gradient_rows(), (self.features, self.output.kind), tile, band)
    }
}
