// The experts for a few tokens, in each quantised format.
#include "../few_tokens/layer.cuh"

namespace moeloom {

#define MOELOOM_FEW_TOKENS(Format, T, suffix)                                                  \
  MOELOOM_KERNEL(few_swiglu_4_##suffix, FewTokensParams, (128, 2), few_swiglu_4<T, Format>(p)) \
  MOELOOM_KERNEL(few_swiglu_8_##suffix, FewTokensParams, (256, 2), few_swiglu_8<T, Format>(p)) \
  MOELOOM_KERNEL(few_down_##suffix, FewTokensParams, (256, 2), few_down<T, Format>(p))

MOELOOM_HALF_FORMATS(MOELOOM_FEW_TOKENS)

}  // namespace moeloom
