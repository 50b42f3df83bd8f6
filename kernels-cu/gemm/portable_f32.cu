// The portable GEMMs in f32.
#include "portable_kernel.cuh"

namespace moeloom {
MOELOOM_PORTABLE_KERNELS(f32, float)
}  // namespace moeloom
