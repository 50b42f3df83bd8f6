// The matvec of plain weights.
#include "matvec.cuh"

namespace moeloom {

template <typename T>
__device__ void matvec_by_block(const MatvecParams& p) {
  matvec<T, 1, 12>(p);
}

// For aligned rows of whole vectors.
template <typename T>
__device__ void matvec_by_warp(const MatvecParams& p) {
  matvec<T, 8, 4>(p);
}

MOELOOM_FLOAT_KERNELS(matvec_by_block, MatvecParams, kLanes, 6)
MOELOOM_HALF_KERNELS(matvec_by_warp, MatvecParams, 128, 8)

}  // namespace moeloom
