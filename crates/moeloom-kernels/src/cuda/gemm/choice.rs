//! Which GEMM kernel and tile a product gets: a pure function of its shape and the device.

use moeloom_core::GemmPath;

use super::product::{Epilogue, Form, Product, Stack};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Hopper(HopperTile),
    Portable,
    /// With the rows and features of its tile.
    Thin([usize; 2]),
}

/// One block's tile in the Hopper kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HopperTile {
    /// The extent along wgmma's M: 128 or 256.
    pub(super) features: usize,
    /// The most along N.
    pub(super) rows: usize,
    /// Whether two blocks share the loads of their wide operand.
    pub(super) paired: bool,
    /// The rows in one TMA copy of a projection's input: a power of two that divides `rows`.
    pub(super) box_rows: usize,
    /// Whether the multiplying warpgroups store by TMA, with no epilogue warpgroup.
    pub(super) stores_itself: bool,
    /// Whether most groups are one tile high, so that L2 is better spent on anything but weights.
    pub(super) reads_weights_once: bool,
    /// The cycles that a block waits to start a tile together with the others.
    pub(super) wave_patience: usize,
}

/// The most rows beside an epilogue warpgroup or a gather. It is over 128 so that groups of a
/// little over a power of two do not need another tile.
const FUSED_ROWS: usize = 144;
const PLAIN_ROWS: usize = 256;

impl HopperTile {
    /// The most rows of the kernel that runs this tile.
    pub(super) fn kernel_rows(&self) -> usize {
        if self.stores_itself { PLAIN_ROWS } else { FUSED_ROWS }
    }
}

/// Whether a projection takes its rows in order and stores its product as it is.
fn is_plain(product: &Product) -> bool {
    product.groups.row_tokens == 0
        && product.output.row_slots == 0
        && product.output.kind != Epilogue::SwiGlu
}

/// Whether TMA and 16-byte accesses can reach everything.
fn suits_hopper(product: &Product) -> bool {
    let coordinate = 1..i32::MAX as usize - 1024;
    let reachable = |stack: &Stack| {
        stack.extents.iter().all(|extent| coordinate.contains(extent))
            && coordinate.contains(&stack.strides[0])
            && (1..1 << 39).contains(&stack.strides[1])
    };
    let output = product.output;
    let writable = if output.kind.writes_f32() {
        // Only TMA stores f32, and it takes any width.
        (output.values | (4 * output.row_stride) | (4 * output.group_stride)).is_multiple_of(16)
            && (product.gradient_rows().is_some() || is_plain(product))
    } else {
        output.aligned != 0
    };
    let gathered_width = match product.form {
        Form::Projection { depths: [depth, 0], .. } => depth,
        Form::Projection { .. } => 1,
        Form::Gradient { left, right, gathers_right } => {
            if gathers_right { right } else { left }.extents[0]
        }
    };
    product.dtype.size() == 2
        && (product.groups.row_tokens == 0 || gathered_width.is_multiple_of(8))
        && product.alignment() == 16
        && coordinate.contains(&product.groups.rows)
        && product.operands().iter().all(reachable)
        && writable
        && output.row_stride < 1 << 31
        && output.group_stride < 1 << 37
}

pub(super) fn choose(
    product: &Product,
    is_hopper: bool,
    multiprocessors: usize,
    path: GemmPath,
) -> Kernel {
    if path == GemmPath::Auto
        && let Some(tile) = thin_tile(product, multiprocessors)
    {
        Kernel::Thin(tile)
    } else if is_hopper && path != GemmPath::Portable && suits_hopper(product) {
        Kernel::Hopper(hopper_tile(product, multiprocessors, path))
    } else {
        Kernel::Portable
    }
}

/// The smallest thin tile that covers a dense f32 output in about one wave, if there is one.
fn thin_tile(product: &Product, multiprocessors: usize) -> Option<[usize; 2]> {
    let Form::Projection { transposed: false, depths: [depth, 0], .. } = product.form else {
        return None;
    };
    let suits = product.groups.offsets == 0
        && product.output.kind == Epilogue::StoreF32
        && product.dtype.size() == 2
        && product.alignment() == 16
        && depth.is_multiple_of(8)
        && (1..1 << 30).contains(&depth);
    let blocks = |[rows, features]: [usize; 2]| {
        product.groups.rows.div_ceil(rows) * product.features.div_ceil(features)
    };
    [[16, 8], [32, 32]].into_iter().find(|&tile| suits && blocks(tile) <= multiprocessors)
}

/// Half a tile's time, where tiles are long and a group's operands far larger than L2.
fn wave_patience(product: &Product, mean_rows: usize) -> usize {
    let (depth, height) = match product.form {
        Form::Projection { depths, .. } => (depths[0] + depths[1], mean_rows),
        Form::Gradient { left, .. } => (mean_rows, left.extents[0]),
    };
    let elements = depth.saturating_mul(height + product.features);
    if depth >= 2048 && height.min(product.features) >= 1024 && elements > 64 << 20 {
        (8 * depth).min(1 << 20)
    } else {
        0
    }
}

fn hopper_tile(product: &Product, multiprocessors: usize, path: GemmPath) -> HopperTile {
    let mean_rows = product.groups.rows.div_ceil(product.groups.count);
    let widest = HopperTile {
        features: 128,
        rows: PLAIN_ROWS,
        paired: multiprocessors > 1,
        box_rows: 64,
        stores_itself: true,
        reads_weights_once: false,
        wave_patience: wave_patience(product, mean_rows),
    };
    if product.gradient_rows().is_some() {
        return widest;
    }

    let (kind, is_plain, is_dense) =
        (product.output.kind, is_plain(product), product.groups.count == 1);
    let weight_rows = product.features * if kind == Epilogue::SwiGlu { 2 } else { 1 };
    let pair_tiles = product.groups.count * mean_rows.div_ceil(256) * weight_rows.div_ceil(256);
    let is_large = mean_rows > 160 && weight_rows > 128 && 3 * pair_tiles >= multiprocessors;
    let (features, rows) = match path {
        GemmPath::Hopper { features, rows } => {
            (if features > 128 && !kind.writes_f32() { 256 } else { 128 }, rows.into())
        }
        _ if is_large && is_plain => (128, PLAIN_ROWS),
        _ if is_large => (256, FUSED_ROWS),
        _ if is_dense => {
            (128, (mean_rows * weight_rows.div_ceil(128)).div_ceil(multiprocessors).max(64))
        }
        // Few rows stream the weights, and shorter tiles leave room for more stages of them.
        _ => (128, (2 * mean_rows).clamp(32, FUSED_ROWS)),
    };
    let stores_itself = is_plain && features == 128;
    let step = if features == 128 && rows > 8 { 16 } else { 8 };
    let rows =
        rows.next_multiple_of(step).clamp(8, if stores_itself { PLAIN_ROWS } else { FUSED_ROWS });
    let has_wide_side = features == 256 || (stores_itself && weight_rows > 128);
    HopperTile {
        features,
        rows,
        paired: widest.paired && has_wide_side && (is_large || path != GemmPath::Auto),
        box_rows: (1 << rows.trailing_zeros()).min(mean_rows.next_power_of_two().clamp(8, 64)),
        stores_itself,
        reads_weights_once: !is_dense
            && !is_large
            && mean_rows <= if is_plain { rows / 4 } else { rows },
        ..widest
    }
}

/// Into how many parts to cut the sum of a dense gradient so that it fills the card; 0 for none.
pub(super) fn dense_partials(rows: usize, [n, k]: [usize; 2], multiprocessors: usize) -> usize {
    let blocks = 2 * n.div_ceil(256) * k.div_ceil(256);
    match (multiprocessors / blocks.max(1)).min(rows / 256) {
        0 | 1 => 0,
        parts => parts,
    }
}

#[cfg(test)]
#[path = "choice_tests.rs"]
mod tests;
