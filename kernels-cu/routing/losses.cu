// The router's load-balancing loss and z-loss, and their gradient.
#include "../common/launch.cuh"
#include "inputs.cuh"
#include "weights.cuh"

namespace moeloom {

struct LossParams {
  Logits logits;
  ExpertIds ids;        // forward only
  const uint8_t* mask;  // may be null
  uint32_t* counts;     // each expert's slots, then the number of real tokens
  // For each part of the batch: E probabilities and the z-loss, then its own counts.
  uint32_t* scratch;
  float* values;  // the two losses, or their gradient
  float* grad_logits;
  uint32_t parts;
  uint32_t sigmoid;

  __device__ __forceinline__ bool is_real(uint64_t token) const { return !mask || mask[token]; }

  // What the balanced probabilities are the softmax of.
  __device__ __forceinline__ float score(float logit) const {
    return sigmoid ? fminf(logit, 0.0f) - log1pf(expf(-fabsf(logit))) : logit;
  }

  __device__ __forceinline__ uint32_t* counts_of(uint64_t part) const {
    return scratch + (2 * part + 1) * (logits.experts + 1);
  }

  __device__ __forceinline__ float* sums_of(uint64_t part) const {
    return reinterpret_cast<float*>(scratch) + 2 * part * (logits.experts + 1);
  }
};

struct Softmax {
  float largest, sum;

  // A whole warp calls it.
  template <typename ValueOf>
  __device__ __forceinline__ static Softmax of(ValueOf value_of, uint32_t count) {
    float largest = -INFINITY;
    for (uint32_t id = lane_index(); id < count; id += 32) largest = fmaxf(largest, value_of(id));
    largest = warp_max(largest);
    return {largest, sum_of_exp(value_of, count, largest)};
  }

  __device__ __forceinline__ float share(float value) const { return expf(value - largest) / sum; }
  __device__ __forceinline__ float log_sum() const { return largest + logf(sum); }
};

struct TokenSoftmaxes {
  Softmax plain, balanced;

  template <typename LogitOf>
  __device__ __forceinline__ static TokenSoftmaxes of(const LossParams& p, LogitOf logit_of) {
    const Softmax plain = Softmax::of(logit_of, p.logits.experts);
    const auto score_of = [&](uint32_t id) { return p.score(logit_of(id)); };
    return {plain, p.sigmoid ? Softmax::of(score_of, p.logits.experts) : plain};
  }
};

constexpr uint32_t kWarps = 32, kThreads = 32 * kWarps;

// A block for each part. Each warp sizes up one token, and then each thread sums its own columns.
template <typename T>
__device__ __forceinline__ void loss_parts(const LossParams& p) {
  extern __shared__ uint32_t counts[];
  __shared__ TokenSoftmaxes found[kWarps];
  const uint32_t experts = p.logits.experts, top_k = p.logits.top_k, warp = threadIdx.x / 32;
  float* sums = p.sums_of(blockIdx.x);
  wait_for_inputs();
  for (uint32_t id = threadIdx.x; id <= experts; id += kThreads) counts[id] = 0, sums[id] = 0.0f;
  __syncthreads();
  for (uint64_t first = blockIdx.x * kWarps; first < p.logits.tokens; first += gridDim.x * kWarps) {
    const uint32_t count = min(uint64_t{kWarps}, p.logits.tokens - first);
    if (warp < count && p.is_real(first + warp)) {
      const auto own = TokenSoftmaxes::of(p, p.logits.of_token<T>(first + warp));
      if (lane_index() == 0) found[warp] = own, atomicAdd(counts + experts, 1);
      for (uint32_t choice = lane_index(); choice < top_k; choice += 32) {
        const uint64_t id = p.ids[(first + warp) * top_k + choice];
        if (id < experts) atomicAdd(counts + id, 1);
      }
    }
    __syncthreads();
    for (uint32_t id = threadIdx.x; id <= experts; id += kThreads) {
      float sum = 0.0f;
      for (uint32_t i = 0; i < count; ++i) {
        if (!p.is_real(first + i)) continue;
        sum += id < experts ? found[i].balanced.share(p.score(p.logits.of_token<T>(first + i)(id)))
                            : found[i].plain.log_sum() * found[i].plain.log_sum();
      }
      sums[id] += sum;
    }
    __syncthreads();
  }
  for (uint32_t id = threadIdx.x; id <= experts; id += kThreads)
    p.counts_of(blockIdx.x)[id] = counts[id];
}

// One block.
__device__ __forceinline__ void loss_totals(const LossParams& p) {
  __shared__ float warp_sums[kWarps], z_sum, real;
  const uint32_t experts = p.logits.experts;
  wait_for_inputs();
  float balance = 0.0f;
  for (uint32_t id = threadIdx.x; id <= experts; id += kThreads) {
    float sum = 0.0f;
    uint32_t count = 0;
#pragma unroll 16
    for (uint32_t part = 0; part < p.parts; ++part)
      sum += p.sums_of(part)[id], count += p.counts_of(part)[id];
    p.counts[id] = count;
    if (id < experts) {
      balance = fmaf(sum, count, balance);
    } else {
      z_sum = sum, real = max(count, 1);
    }
  }
  balance = warp_sum(balance);
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = balance;
  __syncthreads();
  balance = warp_sum(warp_sums[lane_index()]);
  if (threadIdx.x == 0) p.values[0] = balance / real / real * experts, p.values[1] = z_sum / real;
}

// A warp for each token.
template <typename T>
__device__ __forceinline__ void loss_backward(const LossParams& p) {
  const uint64_t token = grid_warp_index();
  const uint32_t experts = p.logits.experts;
  wait_for_inputs();
  if (token >= p.logits.tokens) return;
  float* output = p.grad_logits + token * experts;
  if (!p.is_real(token)) {
    for (uint32_t id = lane_index(); id < experts; id += 32) output[id] = 0.0f;
    return;
  }
  const auto logit_of = p.logits.of_token<T>(token);
  const auto own = TokenSoftmaxes::of(p, logit_of);
  const auto balanced = [&](uint32_t id) { return own.balanced.share(p.score(logit_of(id))); };
  // Only differences between loads matter, and these are exact where the loads are nearly equal.
  const auto load = [&](uint32_t id) { return float(int64_t{p.counts[id]} - p.counts[0]); };
  float mean = 0.0f;
  for (uint32_t id = lane_index(); id < experts; id += 32)
    mean = fmaf(balanced(id), load(id), mean);
  mean = warp_sum(mean);
  const float real = p.counts[experts], by_balance = p.values[0] * experts / real / real;
  const float by_z = 2.0f * p.values[1] / real * own.plain.log_sum();
  for (uint32_t id = lane_index(); id < experts; id += 32) {
    const float slope = p.sigmoid ? 1.0f / (1.0f + expf(logit_of(id))) : 1.0f;
    output[id] = by_balance * balanced(id) * (load(id) - mean) * slope +
                 by_z * own.plain.share(logit_of(id));
  }
}

MOELOOM_FLOAT_KERNELS(loss_parts, LossParams, kThreads)
MOELOOM_KERNEL(sum_loss_parts, LossParams, (kThreads), loss_totals(p))
MOELOOM_FLOAT_KERNELS(loss_backward, LossParams, 128)

}  // namespace moeloom
