//! Launches `decoder/prefetch.cu`.

use moeloom_core::{
    Result, Tensor,
    cuda::{Access, CudaDevice, Image, Launch},
};

static IMAGE: Image = image!("decoder/prefetch");

const MOST_RANGES: usize = 4;
/// Hopper's cache has two halves of 25 MB, and a line may be kept in both.
const MOST_BYTES: usize = 24 << 20;

#[derive(Default)]
#[repr(C)]
struct Params {
    starts: [u64; MOST_RANGES],
    bytes: [u32; MOST_RANGES],
}

pub(crate) fn prefetch(gpu: &CudaDevice, tensors: &[&Tensor]) -> Result<()> {
    if !gpu.properties().is_hopper() {
        return Ok(());
    }
    let (mut access, mut params, mut room) = (Access::new(gpu), Params::default(), MOST_BYTES);
    for (range, tensor) in
        tensors.iter().filter(|tensor| tensor.is_contiguous()).take(MOST_RANGES).enumerate()
    {
        let bytes = tensor.bytes().min(room);
        (params.starts[range], params.bytes[range], room) =
            (access.read(tensor)?, bytes as u32, room - bytes);
    }
    // SAFETY: `Params` mirrors `PrefetchParams`, and each range lies inside a contiguous tensor.
    unsafe {
        gpu.launch(&IMAGE, "prefetch", Launch::new(gpu.properties().multiprocessors, 32), &params)
    }
}
