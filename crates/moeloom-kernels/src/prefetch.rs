//! A hint that tensors are about to be read.

use moeloom_core::{Result, Tensor};

/// Starts to bring `tensors` into a Hopper GPU's second-level cache, in order and as far as they fit.
///
/// It changes no result, and does nothing on other devices or for a tensor that is not contiguous.
/// It pays before a run of small kernels, which would leave the memory idle.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn prefetch(tensors: &[&Tensor]) -> Result<()> {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = tensors.first().and_then(|tensor| tensor.device().as_cuda()) {
        return crate::cuda::prefetch::prefetch(cuda, tensors);
    }
    Ok(())
}
