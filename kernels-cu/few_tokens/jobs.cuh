// The work of a small batch. It is so little that each block derives it again from the logits,
// which is quicker than waiting for one more kernel to share it.
#pragma once

#include "../common/weights.cuh"
#include "../routing/weights.cuh"
#include "quick_select.cuh"
#include "readers.cuh"

namespace moeloom {

constexpr uint32_t kMaxSlots = 128;

struct FewTokensParams {
  Weights gate, up, down;
  const char* tokens;
  uint64_t token_pitch;
  const float* logits;  // [tokens, experts]; null if `ids` and `weights` are given
  uint64_t logits_stride;
  const uint32_t* ids;
  const float* weights;
  char* activations;  // [slots, width]
  void* output;
  uint64_t output_stride;
  uint32_t token_count, hidden, width, experts, top_k, renormalize;
  uint32_t input_rows;  // the most slots in a job: 1 to 4
  Scales gate_scales, up_scales, down_scales;
};

// One pass over an expert's weights, for some of the slots that chose it.
struct Job {
  uint32_t expert;
  uint32_t slots;  // a byte each
  uint32_t count;

  __device__ __forceinline__ uint32_t slot(uint32_t index) const {
    return slots >> 8 * index & 0xff;
  }
};

// Lives in shared memory.
struct JobList {
  alignas(16) uint32_t ids[kMaxSlots];
  float weights[kMaxSlots];
  Job jobs[kMaxSlots];
  uint32_t starts_by_warp[kMaxSlots / 32];
  uint32_t count;

  // The whole block calls it, with at least kMaxSlots threads. `weights` is filled if asked for.
  // `spare` is shared memory that is free meanwhile.
  template <bool kWeighted>
  __device__ __forceinline__ void build(const FewTokensParams& p, void* spare) {
    SelectScratch* scratch = static_cast<SelectScratch*>(spare);
    const uint32_t slots = p.token_count * p.top_k, slot = threadIdx.x;
    // The experts that one token ranks are distinct, so each of its slots is a job.
    const bool distinct = p.logits && p.token_count == 1;
    if (p.logits) {
#pragma unroll 1
      for (uint32_t token = warp_index(); token < p.token_count; token += blockDim.x / 32) {
        const float* logits = p.logits + token * p.logits_stride;
        const auto logit_of = [=](uint32_t id) { return __ldcg(logits + id); };
        const TopK top = quick_top_k([=](uint32_t id) { return order_key(logit_of(id)); },
                                     p.experts, p.top_k, scratch[slot / 32]);
        const WarpRouting routing =
            weigh_softmax(top, logit_of, p.experts, p.top_k, !kWeighted || p.renormalize);
#pragma unroll
        for (int i = 0; i < kChoicesPerLane; ++i) {
          if (!holds_choice(i, p.top_k)) continue;
          const uint32_t own = token * p.top_k + 32 * i + lane_index();
          ids[own] = routing.id[i];
          if (kWeighted) weights[own] = routing.weight[i];
          if (distinct) jobs[own] = {routing.id[i], own, 1};
        }
      }
    } else if (slot < slots) {
      ids[slot] = __ldcg(p.ids + slot);
      if (kWeighted) weights[slot] = __ldcg(p.weights + slot);
    }
    if (slot >= slots && slot < kMaxSlots) ids[slot] = ~0u;
    if (slot == 0) count = slots;
    __syncthreads();
    if (!distinct) group_slots(p, slots);
  }

  // A slot starts a job if the expert's earlier slots fill theirs exactly.
  __device__ __forceinline__ void group_slots(const FewTokensParams& p, uint32_t slots) {
    const uint32_t slot = threadIdx.x, warp = slot / 32, before_lane = (1u << lane_index()) - 1;
    Job job = {slot < slots ? ids[slot] : ~0u, 0, 0};
    uint32_t earlier = 0;
#pragma unroll 1
    for (uint32_t word = 0; 32 * word < slots && job.expert < p.experts; ++word) {
      uint32_t same = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) same |= uint32_t{ids[32 * word + i] == job.expert} << i;
      const uint32_t before = word < warp ? ~0u : word == warp ? before_lane : 0;
      earlier += __popc(same & before);
#pragma unroll 1
      for (same &= ~before; same && job.count < p.input_rows; same &= same - 1) {
        job.slots |= (32 * word + __ffs(same) - 1) << 8 * job.count++;
      }
    }
    const bool starts = job.count && earlier % p.input_rows == 0;
    const uint32_t starters = __ballot_sync(kFullWarp, starts);
    if (slot < kMaxSlots && lane_index() == 0) starts_by_warp[warp] = __popc(starters);
    __syncthreads();
    uint32_t index = __popc(starters & before_lane);
#pragma unroll
    for (uint32_t other = 0; other < kMaxSlots / 32; ++other)
      index += other < warp ? starts_by_warp[other] : 0;
    if (starts) jobs[index] = job;
    if (slot == kMaxSlots - 1) count = index + starts;
    __syncthreads();
  }
};

}  // namespace moeloom
