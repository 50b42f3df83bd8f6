// Softmax top-k routing: one warp for each token.
#include "../common/launch.cuh"
#include "inputs.cuh"
#include "shortlist.cuh"
#include "weights.cuh"

namespace moeloom {

struct RouteParams {
  Logits logits;
  uint32_t* ids;
  float* weights;
};

constexpr int kWarps = 4;

template <typename T>
__device__ __forceinline__ void route(const RouteParams& p) {
  __shared__ Shortlist lists[kWarps];
  const uint64_t token = grid_warp_index();
  const uint32_t experts = p.logits.experts, top_k = p.logits.top_k;
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  const auto logit_of = p.logits.of_token<T>(token);
  const auto key_of = [=](uint32_t id) { return order_key(logit_of(id)); };
  const auto store = [&](const WarpRouting& routing, uint32_t top_k) {
    routing.store(p.ids + token * top_k, p.weights + token * top_k, top_k);
  };
  if (top_k <= kShortlistMostChoices && experts > 64 && experts <= 512) {
    Shortlist& list = lists[threadIdx.x / 32];
    TopK top;
    if (experts <= 128   ? select_by_shortlist<4>(key_of, experts, top_k, list, top)
        : experts <= 256 ? select_by_shortlist<8>(key_of, experts, top_k, list, top)
                         : select_by_shortlist<16>(key_of, experts, top_k, list, top)) {
      // The mask changes nothing, but shows the compiler that no lane has a second choice.
      const uint32_t few = top_k & 31;
      return store(weigh_softmax(top, logit_of, experts, few, p.logits.renormalize), few);
    }
  }
  store(route_softmax(logit_of, experts, top_k, p.logits.renormalize), top_k);
}

MOELOOM_FLOAT_KERNELS(route, RouteParams, 32 * kWarps)

}  // namespace moeloom
