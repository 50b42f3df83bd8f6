// Router weights of one token, by one warp. Every kernel that needs them calls these functions,
// so a token's weights have the same bits on every path. Products use the _rn intrinsics, which
// the compiler never fuses.
#pragma once

#include <cmath>

#include "select.cuh"

namespace moeloom {

__device__ __forceinline__ uint32_t choice_index(int i) { return i * 32 + lane_index(); }

__device__ __forceinline__ bool holds_choice(int i, uint32_t top_k) {
  return choice_index(i) < top_k;
}

// One token's routing: lane l holds choices l and l + 32. Choices from top_k on are unspecified.
struct WarpRouting {
  uint32_t id[kChoicesPerLane];
  float weight[kChoicesPerLane];

  // Writes the token's `top_k` ids and weights, to global or shared memory.
  __device__ __forceinline__ void store(uint32_t* ids, float* weights, uint32_t top_k) const {
#pragma unroll
    for (int i = 0; i < kChoicesPerLane; ++i) {
      if (holds_choice(i, top_k)) {
        ids[choice_index(i)] = id[i];
        weights[choice_index(i)] = weight[i];
      }
    }
  }
};

// One value for each of a lane's choices.
struct PerChoice {
  float value[kChoicesPerLane];
};

__device__ __forceinline__ float sum_of_choices(PerChoice terms, uint32_t top_k) {
  return warp_sum(__fadd_rn(holds_choice(0, top_k) ? terms.value[0] : 0.0f,
                            holds_choice(1, top_k) ? terms.value[1] : 0.0f));
}

// NaN if any choice is NaN.
__device__ __forceinline__ float max_of_choices(PerChoice terms, uint32_t top_k) {
  const uint32_t key = max(holds_choice(0, top_k) ? order_key(terms.value[0]) : kExcludedKey,
                           holds_choice(1, top_k) ? order_key(terms.value[1]) : kExcludedKey);
  return key_score(__reduce_max_sync(kFullWarp, key));
}

__device__ __forceinline__ PerChoice divided(PerChoice terms, float divisor) {
  return {{terms.value[0] / divisor, terms.value[1] / divisor}};
}

__device__ __forceinline__ PerChoice exp_below(PerChoice logits, float shift) {
  return {{expf(logits.value[0] - shift), expf(logits.value[1] - shift)}};
}

// The softmax's denominator over the whole row.
template <typename LogitOf>
__device__ __forceinline__ float sum_of_exp(LogitOf logit_of, uint32_t experts, float row_max) {
  float sum = 0.0f;
#pragma unroll 4
  for (uint32_t id = lane_index(); id < experts; id += 32) {
    sum = __fadd_rn(sum, expf(logit_of(id) - row_max));
  }
  return warp_sum(sum);
}

// The softmax over the chosen logits alone, given their maximum.
__device__ __forceinline__ PerChoice renormalized_softmax(PerChoice logits, float chosen_max,
                                                          uint32_t top_k) {
  const PerChoice terms = exp_below(logits, chosen_max);
  return divided(terms, sum_of_choices(terms, top_k));
}

// sigmoid(logit) / exp(shift), with no overflow when min(logit, 0) <= shift <= 0.
__device__ __forceinline__ float shifted_sigmoid(float logit, float shift) {
  return expf(fminf(logit, 0.0f) - shift) / __fadd_rn(1.0f, expf(-fabsf(logit)));
}

// The chosen logits' sigmoids. Shifting keeps the renormalised ratios when all of them underflow.
__device__ __forceinline__ PerChoice sigmoid_shares(PerChoice logits, uint32_t top_k,
                                                    bool renormalize) {
  const float shift = renormalize ? fminf(max_of_choices(logits, top_k), 0.0f) : 0.0f;
  const PerChoice terms = {
      {shifted_sigmoid(logits.value[0], shift), shifted_sigmoid(logits.value[1], shift)}};
  return renormalize ? divided(terms, sum_of_choices(terms, top_k)) : terms;
}

// What a row whose scores cannot be ranked gets: ids 0..k with NaN weights.
__device__ __forceinline__ WarpRouting unrankable_routing() {
  return {{lane_index(), lane_index() + 32}, {NAN, NAN}};
}

// The routing of a token whose best logits are `top`.
template <typename LogitOf>
__device__ __forceinline__ WarpRouting weigh_softmax(const TopK& top, LogitOf logit_of,
                                                     uint32_t experts, uint32_t top_k,
                                                     bool renormalize) {
  const PerChoice logits = {{key_score(top.choice[0].key), key_score(top.choice[1].key)}};
  // NaN ranks first, so this one test covers any NaN, any +inf and a row of -inf.
  const float row_max = __shfl_sync(kFullWarp, logits.value[0], 0);
  if (!isfinite(row_max)) return unrankable_routing();
  const PerChoice weights =
      renormalize ? renormalized_softmax(logits, row_max, top_k)
                  : divided(exp_below(logits, row_max), sum_of_exp(logit_of, experts, row_max));
  return {{top.choice[0].id, top.choice[1].id}, {weights.value[0], weights.value[1]}};
}

// Softmax top-k routing of one token. `logit_of(id)` gives an f32 logit for any id < experts.
// The whole warp must call it, with 1 <= top_k <= min(experts, 64).
template <typename LogitOf>
__device__ __forceinline__ WarpRouting route_softmax(LogitOf logit_of, uint32_t experts,
                                                     uint32_t top_k, bool renormalize) {
  const auto key_of = [=](uint32_t id) { return order_key(logit_of(id)); };
  return weigh_softmax(select_top_k(key_of, experts, top_k), logit_of, experts, top_k, renormalize);
}

}  // namespace moeloom
