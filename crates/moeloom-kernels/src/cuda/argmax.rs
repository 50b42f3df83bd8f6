//! Launches `reductions/argmax.cu`.

use moeloom_core::{
    DType, GemmPath, Result, Tensor,
    cuda::{Access, Image, Launch, SYNC_WORDS},
};

use super::Gpu;

static IMAGE: Image = image!("reductions/argmax");

const MOST_THREADS: usize = 512;
const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
const LARGEST_CLUSTER: usize = 8;
/// Fewer vectors than this for each thread are not worth more threads or blocks.
const VECTORS_PER_THREAD: usize = 4;
const MEETING_WORDS: usize = 4;

#[repr(C)]
struct Params {
    logits: u64,
    row_stride: usize,
    output: u64,
    output_stride: usize,
    meetings: u64,
    width: u32,
    blocks_per_row: u32,
    share: u32,
    answer: u32,
}

/// How the rows are spread over the card.
#[derive(Debug)]
struct Spread {
    threads: usize,
    blocks_per_row: usize,
    /// Whether a row's blocks are a cluster. If not, they meet in the sync words.
    clustered: bool,
}

impl Spread {
    fn new(rows: usize, vectors: usize, multiprocessors: usize, has_clusters: bool) -> Self {
        let threads = vectors.div_ceil(VECTORS_PER_THREAD).next_multiple_of(32).min(MOST_THREADS);
        let resident =
            (BLOCKS_PER_MULTIPROCESSOR * multiprocessors).min(SYNC_WORDS / MEETING_WORDS);
        let wanted = (resident / rows.max(1)).min(vectors / (VECTORS_PER_THREAD * threads)).max(1);
        let cluster = 1 << wanted.min(LARGEST_CLUSTER).ilog2();
        // A cluster stays inside one group of multiprocessors, so wide ones cannot fill the card evenly.
        let clustered = has_clusters && (wanted <= 2 || 8 * rows * cluster <= 7 * multiprocessors);
        Self { threads, blocks_per_row: if clustered { cluster } else { wanted }, clustered }
    }
}

pub(crate) fn argmax(gpu: Gpu<'_>, logits: &Tensor, output: &Tensor) -> Result<()> {
    let ([rows, width], dtype) = (logits.dims("logits")?, logits.dtype());
    let vectors = (width * dtype.size()).div_ceil(16);
    let has_clusters = gpu.properties().is_hopper() && gpu.tuning.gemm_path != GemmPath::Portable;
    let Spread { threads, blocks_per_row, clustered } =
        Spread::new(rows, vectors, gpu.multiprocessors(), has_clusters);

    let mut access = Access::new(&gpu);
    let params = Params {
        logits: access.read(logits)?,
        row_stride: logits.strides()[0],
        output: access.write(output)?,
        output_stride: output.strides()[0],
        meetings: if clustered || blocks_per_row == 1 { 0 } else { gpu.sync_words() },
        width: width as u32,
        blocks_per_row: blocks_per_row as u32,
        share: vectors.div_ceil(blocks_per_row).next_multiple_of(8) as u32,
        answer: match output.dtype() {
            DType::I32 => 0,
            DType::I64 => 1,
            _ => 2,
        },
    };
    let cluster = if clustered { blocks_per_row } else { 1 };
    let launch = Launch { cluster, ..Launch::new(rows * blocks_per_row, threads) };
    // SAFETY: `Params` mirrors `ArgmaxParams`, the entry point checked the shapes, and rows are
    // shared only when there are few enough for each to have a meeting.
    unsafe { gpu.launch(&IMAGE, &format!("argmax_{dtype}"), launch, &params) }
}

#[cfg(test)]
mod tests {
    use super::Spread;

    #[test]
    fn the_spread_over_an_h100() {
        let line = |(rows, width): (usize, usize)| {
            format!("{rows} x {width}: {:?}", Spread::new(rows, width / 4, 132, true))
        };
        let cases = [
            (1, 8),
            (1, 32_000),
            (1, 151_936),
            (14, 151_936),
            (16, 151_936),
            (128, 151_936),
            (199, 151_936),
        ];
        insta::assert_snapshot!(cases.map(line).join("\n"), @r"
        1 x 8: Spread { threads: 32, blocks_per_row: 1, clustered: true }
        1 x 32000: Spread { threads: 512, blocks_per_row: 2, clustered: true }
        1 x 151936: Spread { threads: 512, blocks_per_row: 8, clustered: true }
        14 x 151936: Spread { threads: 512, blocks_per_row: 8, clustered: true }
        16 x 151936: Spread { threads: 512, blocks_per_row: 16, clustered: false }
        128 x 151936: Spread { threads: 512, blocks_per_row: 2, clustered: true }
        199 x 151936: Spread { threads: 512, blocks_per_row: 1, clustered: true }
        ");
    }
}
