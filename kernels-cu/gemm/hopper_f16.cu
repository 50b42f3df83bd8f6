// The Hopper GEMMs in f16.
#include "hopper_kernel.cuh"

namespace moeloom {
MOELOOM_HOPPER_KERNELS(f16)
}  // namespace moeloom
