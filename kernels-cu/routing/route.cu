// Softmax top-k routing: one warp for each token.
#include "../common/launch.cuh"
#include "inputs.cuh"
#include "weights.cuh"

namespace moeloom {

struct RouteParams {
  Logits logits;
  uint32_t* ids;
  float* weights;
};

template <typename T>
__device__ __forceinline__ void route(const RouteParams& p) {
  const uint64_t token = grid_warp_index();
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  const auto logit_of = p.logits.of_token<T>(token);
  route_softmax(logit_of, p.logits.experts, p.logits.top_k, p.logits.renormalize)
      .store(p.ids + token * p.logits.top_k, p.weights + token * p.logits.top_k, p.logits.top_k);
}

MOELOOM_FLOAT_KERNELS(route, RouteParams, 128)

}  // namespace moeloom
