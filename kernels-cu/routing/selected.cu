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
                                                     LogitOf logit_of) {
  Selection s = {};
  bool in_range = true;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const uint64_t id =
        holds_choice(i, p.logits.top_k) ? p.ids[token * p.logits.top_k + choice_index(i)] : 0;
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
    s.share = sigmoid_shares(s.logit, p.logits.top_k, p.logits.renormalize);
  } else if (p.logits.renormalize) {
    s.share =
        renormalized_softmax(s.logit, max_of_choices(s.logit, p.logits.top_k), p.logits.top_k);
  } else {
    s.row_sum = sum_of_exp(logit_of, p.logits.experts, s.row_max);
    s.share = divided(exp_below(s.logit, s.row_max), s.row_sum);
  }
  return s;
}

template <typename T>
__device__ __forceinline__ void selected_weights(const SelectedParams& p) {
  const uint64_t token = grid_warp_index();
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  const Selection s = score_selection(p, token, p.logits.of_token<T>(token));
  float* weights = static_cast<float*>(p.output) + token * p.output_stride;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (holds_choice(i, p.logits.top_k)) {
      weights[choice_index(i)] = s.valid ? p.scale * s.share.value[i] : NAN;
    }
  }
}

// For each choice, the sum of `terms` over the choices with the same id, in choice order.
__device__ __forceinline__ PerChoice merge_repeats(const Selection& s, PerChoice terms,
                                                   uint32_t top_k) {
  PerChoice merged = {};
  for (uint32_t choice = 0; choice < top_k; ++choice) {
    const uint32_t id = __shfl_sync(kFullWarp, choice < 32 ? s.id[0] : s.id[1], choice);
    const float term =
        __shfl_sync(kFullWarp, choice < 32 ? terms.value[0] : terms.value[1], choice);
#pragma unroll
    for (int i = 0; i < kChoicesPerLane; ++i) merged.value[i] += id == s.id[i] ? term : 0.0f;
  }
  return merged;
}

template <typename T, typename Gradient>
__device__ __forceinline__ void write_logit_gradients(const SelectedParams& p) {
  const uint64_t token = grid_warp_index();
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  const auto logit_of = p.logits.of_token<T>(token);
  PerChoice grad, terms;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    grad.value[i] = holds_choice(i, p.logits.top_k)
                        ? p.grad_weights[token * p.logits.top_k + choice_index(i)]
                        : 0;
  }
  const Selection s = score_selection(p, token, logit_of);
  const float mean = sum_of_choices(
      {{grad.value[0] * s.share.value[0], grad.value[1] * s.share.value[1]}}, p.logits.top_k);
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const float slope = p.sigmoid ? shifted_sigmoid(-s.logit.value[i], 0.0f) : 1.0f;
    const float centred = p.logits.renormalize ? grad.value[i] - mean : grad.value[i];
    terms.value[i] = p.scale * s.share.value[i] * centred * slope;
  }
  const PerChoice merged = merge_repeats(s, terms, p.logits.top_k);

  // Only the plain softmax reaches the logits that were not selected.
  const bool dense = !p.sigmoid && !p.logits.renormalize;
  const float dense_factor = dense ? -p.scale * mean / s.row_sum : 0.0f;
  const auto shared_part = [&](float logit) { return dense_factor * expf(logit - s.row_max); };
  Gradient* output = static_cast<Gradient*>(p.output) + token * p.output_stride;
#pragma unroll 4
  for (uint32_t id = lane_index(); id < p.logits.experts; id += 32) {
    const float value = dense ? shared_part(logit_of(id)) : 0.0f;
    output[id] = from_float<Gradient>(s.valid ? value : NAN);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (s.valid && holds_choice(i, p.logits.top_k)) {
      const float value = merged.value[i] + (dense ? shared_part(s.logit.value[i]) : 0.0f);
      output[s.id[i]] = from_float<Gradient>(value);
    }
  }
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
