// Grouped sigmoid routing: one warp for each token.
#include "../common/launch.cuh"
#include "inputs.cuh"
#include "weights.cuh"

namespace moeloom {

struct GroupedRouteParams {
  Logits logits;
  const float* bias;  // may be null
  uint32_t* ids;
  float* weights;
  uint32_t groups;
  uint32_t top_groups;
  uint32_t sum_best_two;
  float scale;
};

// Excludes the experts outside the best groups. `group_keys` is scratch for one key a group.
__device__ __forceinline__ void keep_best_groups(const GroupedRouteParams& p, uint32_t* keys,
                                                 uint32_t* group_keys) {
  const uint32_t size = p.logits.experts / p.groups;
  for (uint32_t group = lane_index(); group < p.groups; group += 32) {
    uint32_t best = kExcludedKey, second = kExcludedKey;
    // Each lane starts at another member, which avoids bank conflicts between groups.
    uint32_t member = lane_index() % size;
#pragma unroll 4
    for (uint32_t step = 0; step < size; ++step) {
      const uint32_t key = keys[group * size + member];
      second = max(second, min(best, key));
      best = max(best, key);
      member = member + 1 == size ? 0 : member + 1;
    }
    group_keys[group] = p.sum_best_two ? order_key(key_score(best) + key_score(second)) : best;
  }
  __syncwarp();
  const auto group_key = [=](uint32_t group) { return group_keys[group]; };
  RereadRanking ranking(group_key, p.groups);
  Candidate last_kept = {};
  for (uint32_t rank = 0; rank < p.top_groups; ++rank) last_kept = ranking.next();
  for (uint32_t id = lane_index(); id < p.logits.experts; id += 32) {
    const uint32_t group = id / size;
    if (Candidate{group_keys[group], group}.follows(last_kept)) keys[id] = kExcludedKey;
  }
  __syncwarp();
}

template <typename LogitOf>
__device__ __forceinline__ WarpRouting route_token(const GroupedRouteParams& p, LogitOf logit_of,
                                                   uint32_t* keys) {
  bool has_nan = false;
#pragma unroll 4
  for (uint32_t id = lane_index(); id < p.logits.experts; id += 32) {
    const float score = shifted_sigmoid(logit_of(id), 0.0f);
    const uint32_t key = order_key(score + (p.bias ? p.bias[id] : 0.0f));
    keys[id] = key;
    has_nan |= key == kNanKey;
  }
  if (__any_sync(kFullWarp, has_nan)) return unrankable_routing();
  __syncwarp();
  if (p.top_groups < p.groups) keep_best_groups(p, keys, keys + p.logits.experts);

  const TopK top =
      select_top_k([=](uint32_t id) { return keys[id]; }, p.logits.experts, p.logits.top_k);
  const uint32_t first = top.choice[0].id, second = top.choice[1].id;
  const PerChoice shares =
      sigmoid_shares({{logit_of(first), logit_of(second)}}, p.logits.top_k, p.logits.renormalize);
  return {{first, second}, {p.scale * shares.value[0], p.scale * shares.value[1]}};
}

// Dynamic shared memory: experts + groups words for each warp.
template <typename T>
__device__ __forceinline__ void route_grouped(const GroupedRouteParams& p) {
  extern __shared__ uint32_t block_keys[];
  const uint64_t token = grid_warp_index();
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  route_token(p, p.logits.of_token<T>(token),
              block_keys + threadIdx.x / 32 * (p.logits.experts + p.groups))
      .store(p.ids + token * p.logits.top_k, p.weights + token * p.logits.top_k, p.logits.top_k);
}

MOELOOM_FLOAT_KERNELS(route_grouped, GroupedRouteParams, 128)

}  // namespace moeloom
