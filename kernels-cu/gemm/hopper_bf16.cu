// The Hopper GEMMs in bf16.
#include "hopper_kernel.cuh"

namespace moeloom {
MOELOOM_HOPPER_KERNELS(bf16)
}  // namespace moeloom
