// Router weights for a given selection, and their gradient: one warp for each token.
#include "../common/launch.cuh"
#include "inputs.cuh"
#include "weights.cuh"

namespace moeloom {

struct SelectedParams {
  Logits logits;
  ExpertIds ids;
  const float* grad_weights;  // backward only
  void* output;               // the weights, or the logits' gradient
  uint64_t output_stride;
  uint32_t sigmoid;
  float scale;
};

// One token's selection, before the scale.
struct Selection {
  bool valid;
  uint32_t id[kChoicesPerLane];
  PerChoice logit;
  PerChoice share;
  // The softmax over all experts is exp(logit - row_max) / row_sum.
  float row_max;
  float row_sum;
};

template <typename LogitOf>
__device__ __forceinline__ Selection score_selection(const SelectedParams& p, uint64_t token,
                                                     uint32_t top_k, LogitOf logit_of) {
  Selection s = {};
  bool in_range = true;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const uint64_t id = holds_choice(i, top_k) ? p.ids[token * top_k + choice_index(i)] : 0;
    in_range &= id < p.logits.experts;
    s.id[i] = id < p.logits.experts ? id : 0;
  }
  uint32_t max_key = kExcludedKey;
  if (!p.sigmoid) {
#pragma unroll 8
    for (uint32_t id = lane_index(); id < p.logits.experts; id += 32) {
      max_key = max(max_key, order_key(logit_of(id)));
    }
    s.row_max = key_score(__reduce_max_sync(kFullWarp, max_key));
  }
  s.valid = __all_sync(kFullWarp, in_range) && isfinite(s.row_max);
  s.logit = {{logit_of(s.id[0]), logit_of(s.id[1])}};
  if (p.sigmoid) {
    s.share = sigmoid_shares(s.logit, top_k, p.logits.renormalize);
  } else if (p.logits.renormalize) {
    s.share = renormalized_softmax(s.logit, max_of_choices(s.logit, top_k), top_k);
  } else {
    s.row_sum = sum_of_exp(logit_of, p.logits.experts, s.row_max);
    s.share = divided(exp_below(s.logit, s.row_max), s.row_sum);
  }
  return s;
}

template <typename T>
__device__ __forceinline__ void selected_weights(const SelectedParams& p) {
  const uint32_t top_k = p.logits.top_k;
  const uint64_t token = grid_warp_index();
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  const Selection s = score_selection(p, token, top_k, p.logits.of_token<T>(token));
  float* weights = static_cast<float*>(p.output) + token * p.output_stride;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (holds_choice(i, top_k)) {
      weights[choice_index(i)] = s.valid ? p.scale * s.share.value[i] : NAN;
    }
  }
}

// For each choice, the sum of `terms` over the choices with the same id, in choice order.
__device__ __forceinline__ PerChoice merge_repeats(const Selection& s, PerChoice terms,
                                                   uint32_t top_k) {
  const uint32_t own_id = holds_choice(0, top_k) ? s.id[0] : 0xffffffffu;
  const bool repeats = __match_any_sync(kFullWarp, own_id) != 1u << lane_index();
  if (top_k <= 32 && !__any_sync(kFullWarp, repeats && holds_choice(0, top_k))) return terms;
  PerChoice merged = {};
#pragma unroll 1
  for (uint32_t choice = 0; choice < top_k; ++choice) {
    const uint32_t id = __shfl_sync(kFullWarp, choice < 32 ? s.id[0] : s.id[1], choice);
    const float term =
        __shfl_sync(kFullWarp, choice < 32 ? terms.value[0] : terms.value[1], choice);
#pragma unroll
    for (int i = 0; i < kChoicesPerLane; ++i) merged.value[i] += id == s.id[i] ? term : 0.0f;
  }
  return merged;
}

template <typename T>
__device__ __forceinline__ void zero_row(T* row, uint32_t width) {
  const bool aligned = reinterpret_cast<uint64_t>(row) % 16 == 0;
  const uint32_t whole = aligned ? width - width % kVectorWidth<T> : 0;
#pragma unroll 1
  for (uint32_t i = lane_index() * kVectorWidth<T>; i < whole; i += 32 * kVectorWidth<T>) {
    Vector<T>{}.store(row + i);
  }
#pragma unroll 1
  for (uint32_t i = whole + lane_index(); i < width; i += 32) row[i] = from_float<T>(0.0f);
}

template <typename T, typename Gradient>
__device__ __forceinline__ void write_token_gradient(const SelectedParams& p, uint64_t token,
                                                     uint32_t top_k) {
  const auto logit_of = p.logits.of_token<T>(token);
  PerChoice grad, terms;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    grad.value[i] = holds_choice(i, top_k) ? p.grad_weights[token * top_k + choice_index(i)] : 0;
  }
  const Selection s = score_selection(p, token, top_k, logit_of);
  const float mean =
      sum_of_choices({{grad.value[0] * s.share.value[0], grad.value[1] * s.share.value[1]}}, top_k);
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const float slope = p.sigmoid ? shifted_sigmoid(-s.logit.value[i], 0.0f) : 1.0f;
    const float centred = p.logits.renormalize ? grad.value[i] - mean : grad.value[i];
    terms.value[i] = p.scale * s.share.value[i] * centred * slope;
  }
  const PerChoice merged = merge_repeats(s, terms, top_k);

  // Only the plain softmax reaches the logits that were not selected.
  const bool dense = !p.sigmoid && !p.logits.renormalize;
  const float dense_factor = dense ? -p.scale * mean / s.row_sum : 0.0f;
  const auto shared_part = [&](float logit) { return dense_factor * expf(logit - s.row_max); };
  Gradient* output = static_cast<Gradient*>(p.output) + token * p.output_stride;
  if (s.valid && !dense) {
    zero_row(output, p.logits.experts);
  } else {
#pragma unroll 4
    for (uint32_t id = lane_index(); id < p.logits.experts; id += 32) {
      output[id] = from_float<Gradient>(s.valid ? shared_part(logit_of(id)) : NAN);
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (s.valid && holds_choice(i, top_k)) {
      const float value = merged.value[i] + (dense ? shared_part(s.logit.value[i]) : 0.0f);
      output[s.id[i]] = from_float<Gradient>(value);
    }
  }
}

template <typename T, typename Gradient>
__device__ __forceinline__ void write_logit_gradients(const SelectedParams& p) {
  const uint64_t token = grid_warp_index();
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  // The mask changes nothing, but shows the compiler that no lane has a second choice.
  if (p.logits.top_k < 32) return write_token_gradient<T, Gradient>(p, token, p.logits.top_k & 31);
  write_token_gradient<T, Gradient>(p, token, p.logits.top_k);
}

// Each is named for the logits' type, and its kernels for the gradient's.
template <typename Gradient>
__device__ __forceinline__ void backward_f32_to(const SelectedParams& p) {
  write_logit_gradients<float, Gradient>(p);
}

template <typename Gradient>
__device__ __forceinline__ void backward_f16_to(const SelectedParams& p) {
  write_logit_gradients<f16, Gradient>(p);
}

template <typename Gradient>
__device__ __forceinline__ void backward_bf16_to(const SelectedParams& p) {
  write_logit_gradients<bf16, Gradient>(p);
}

MOELOOM_FLOAT_KERNELS(selected_weights, SelectedParams, 128)
MOELOOM_FLOAT_KERNELS(backward_f32_to, SelectedParams, 128)
MOELOOM_FLOAT_KERNELS(backward_f16_to, SelectedParams, 128)
MOELOOM_FLOAT_KERNELS(backward_bf16_to, SelectedParams, 128)

}  // namespace moeloom
