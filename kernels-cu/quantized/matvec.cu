// The matvec of each quantised format.
#include "../reductions/matvec.cuh"
#include "formats.cuh"

namespace moeloom {

#define MOELOOM_MATVEC(Format, T, suffix)                                                      \
  MOELOOM_KERNEL(matvec_by_block_##suffix, MatvecParams, (kLanes), matvec<T, 1, 2, Format>(p)) \
  MOELOOM_KERNEL(matvec_by_warp_##suffix, MatvecParams, (128, 4), matvec<T, 8, 4, Format>(p))

MOELOOM_FLOAT_FORMATS(MOELOOM_MATVEC)

}  // namespace moeloom
