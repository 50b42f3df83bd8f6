// The portable GEMMs in bf16.
#include "portable_kernel.cuh"

namespace moeloom {
MOELOOM_PORTABLE_KERNELS(bf16, bf16)
}  // namespace moeloom
