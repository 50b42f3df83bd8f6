// The experts for a few tokens, with plain weights.
#include "layer.cuh"

namespace moeloom {

MOELOOM_HALF_KERNELS(few_swiglu_4, FewTokensParams, 128, 2)
MOELOOM_HALF_KERNELS(few_swiglu_8, FewTokensParams, 256, 2)
MOELOOM_HALF_KERNELS(few_down, FewTokensParams, 256, 2)

}  // namespace moeloom
