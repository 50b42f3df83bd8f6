// The work of a small batch. It is so little that each block derives it again from the logits,
// which is quicker than waiting for one more kernel to share it.
#pragma once

#include "../routing/weights.cuh"

namespace moeloom {

constexpr uint32_t kMaxSlots = 128;

struct Weights {
  const char* data;
  uint64_t pitch;  // bytes
  uint64_t expert_pitch;

  __device__ __forceinline__ const char* row(uint32_t expert, uint32_t index) const {
    return data + expert * expert_pitch + index * pitch;
  }
};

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
  uint32_t release_steps, prefetch_steps;
  uint32_t* stamps;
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
  uint32_t count;

  // The whole block calls it, with at least kMaxSlots threads.
  __device__ __forceinline__ void build(const FewTokensParams& p) {
    const uint32_t slots = p.token_count * p.top_k, slot = threadIdx.x;
    if (slot == 0) count = 0;
    if (p.logits) {
      for (uint32_t token = slot / 32; token < p.token_count; token += blockDim.x / 32) {
        const float* logits = p.logits + token * p.logits_stride;
        route_softmax([=](uint32_t id) { return __ldcg(logits + id); }, p.experts, p.top_k,
                      p.renormalize)
            .store(ids + token * p.top_k, weights + token * p.top_k, p.top_k);
      }
    } else if (slot < slots) {
      ids[slot] = __ldcg(p.ids + slot);
      weights[slot] = __ldcg(p.weights + slot);
    }
    __syncthreads();

    // A slot starts a job if the expert's earlier slots fill theirs exactly.
    Job job = {slot < slots ? ids[slot] : ~0u, 0, 0};
    uint32_t earlier = 0;
    if (job.expert < p.experts) {
#pragma unroll 8
      for (uint32_t other = 0; other < slots; ++other) {
        const bool same = ids[other] == job.expert;
        earlier += same && other < slot;
        if (same && other >= slot && job.count < p.input_rows)
          job.slots |= other << 8 * job.count++;
      }
    }
    const bool starts = job.count && earlier % p.input_rows == 0;
    const uint32_t starters = __ballot_sync(kFullWarp, starts);
    // Warps take turns, so that every block numbers the jobs alike.
    for (uint32_t first = 0; first < slots; first += 32) {
      if (slot - first < 32) {
        const uint32_t before = count;
        __syncwarp();
        if (starts) jobs[before + __popc(starters & ((1u << lane_index()) - 1))] = job;
        if (slot == first) count = before + __popc(starters);
      }
      __syncthreads();
    }
  }
};

}  // namespace moeloom
