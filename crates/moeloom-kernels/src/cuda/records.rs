//! Launches `records/move.cu`, and mirrors the arguments of `records/stage.cuh`.

use moeloom_core::{
    GemmPath, Result, Tensor,
    cuda::{Access, Image, Launch},
};

use super::Gpu;
use crate::records::{MAX_FIELDS, RecordRows, Workers};

static IMAGE: Image = image!("records/move");

/// Small enough for a multiprocessor to hold a piece for each of its warps.
const PIECE_BYTES: usize = 4096;
const WARPS: usize = 4;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part {
    rows: u64,
    stride: usize,
    offset: u32,
    bytes: u32,
}

#[repr(C)]
pub(super) struct DeviceRows {
    parts: [Part; MAX_FIELDS + 2],
    map: u64,
    part_count: u32,
    entries: u32,
    rows: u32,
    unused: u32,
}

impl DeviceRows {
    /// `claim` is [`Access::read`] or [`Access::write`].
    pub(super) fn new<'a>(
        access: &mut Access<'a>,
        claim: fn(&mut Access<'a>, &'a Tensor) -> Result<u64>,
        side: &'a RecordRows,
    ) -> Result<Self> {
        let mut parts = [Part::default(); MAX_FIELDS + 2];
        for ((part, tensor), place) in parts.iter_mut().zip(&side.parts).zip(side.layout().parts())
        {
            *part = Part {
                rows: claim(access, tensor)?,
                stride: tensor.strides()[0].wrapping_mul(tensor.dtype().size()),
                offset: place.start as u32,
                bytes: place.len() as u32,
            };
        }
        Ok(Self {
            parts,
            map: access.read_optional(side.map.as_ref())?,
            part_count: side.parts.len() as u32,
            entries: side.entries() as u32,
            rows: side.rows as u32,
            unused: 0,
        })
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Pieces {
    record_bytes: u32,
    bytes: u32,
    count: u32,
    bulk: u32,
}

impl Pieces {
    /// Nearly equal pieces of at most `most_bytes`, a multiple of 128.
    pub(super) fn new(gpu: Gpu<'_>, side: &RecordRows, most_bytes: usize) -> Self {
        let record_bytes = side.layout().packed_bytes();
        let count = record_bytes.div_ceil(most_bytes).max(1);
        let bytes = record_bytes.div_ceil(count).next_multiple_of(128).max(128);
        let bulk = gpu.properties().capability.0 >= 9 && gpu.tuning.gemm_path != GemmPath::Portable;
        Self {
            record_bytes: record_bytes as u32,
            bytes: bytes as u32,
            count: record_bytes.div_ceil(bytes) as u32,
            bulk: bulk.into(),
        }
    }

    pub(super) fn launch(&self, blocks: usize, warps: usize) -> Launch {
        let shared_memory = warps * (self.bytes as usize + 128);
        Launch { shared_memory, ..Launch::new(blocks, 32 * warps) }
    }
}

#[repr(C)]
struct Params {
    source: DeviceRows,
    target: DeviceRows,
    pieces: Pieces,
    status: u64,
}

pub(crate) fn copy(
    gpu: Gpu<'_>,
    source: &RecordRows,
    target: &RecordRows,
    workers: Option<Workers>,
) -> Result<()> {
    let (mut access, pieces) = (Access::new(&gpu), Pieces::new(gpu, source, PIECE_BYTES));
    let params = Params {
        source: DeviceRows::new(&mut access, Access::read, source)?,
        target: DeviceRows::new(&mut access, Access::write, target)?,
        pieces,
        status: gpu.status_word(),
    };
    let blocks = (source.entries() * pieces.count as usize).div_ceil(WARPS).min(1 << 24);
    let Workers { blocks, warps } = workers.unwrap_or(Workers { blocks, warps: WARPS });
    // SAFETY: `Params` mirrors `MoveParams`. Both sides have records of one size, the target has
    // the source's entries, and the kernel checks each row that a map names.
    unsafe { gpu.launch(&IMAGE, "copy_records", pieces.launch(blocks, warps), &params) }
}
