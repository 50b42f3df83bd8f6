// The portable GEMMs in f16.
#include "portable_kernel.cuh"

namespace moeloom {
MOELOOM_PORTABLE_KERNELS(f16, f16)
}  // namespace moeloom
