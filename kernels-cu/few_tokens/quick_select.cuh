// Top-k with the result of select_top_k and a third of its latency, for a warp that has the
// multiprocessor to itself. It ranks by counting, where select_top_k takes k dependent rounds.
#pragma once

#include "../routing/select.cuh"

namespace moeloom {

// One warp's shared memory.
struct SelectScratch {
  alignas(16) uint32_t lane_best[32];
  alignas(16) uint64_t candidates[32];  // the key, then the inverted id: a larger one ranks first
  Candidate ranked[32];
};

// Gives false if too many keys are close to the best.
template <int kPerLane, typename KeyOf>
__device__ __forceinline__ bool rank_by_counting(KeyOf key_of, uint32_t count, uint32_t top_k,
                                                 SelectScratch& scratch) {
  const uint32_t lane = lane_index();
  uint32_t keys[kPerLane], best = kExcludedKey, better = 0, found = 0;
  load_keys(keys, key_of, count);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) best = max(best, keys[i]);
  scratch.lane_best[lane] = best;
  scratch.candidates[lane] = 0;
  __syncwarp();
#pragma unroll
  for (int other = 0; other < 32; ++other) better += scratch.lane_best[other] > best;
  // At least top_k lanes reach this, so no lower key can be chosen.
  const uint32_t lowest = __reduce_min_sync(kFullWarp, better < top_k ? best : kNanKey);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint32_t holders = __ballot_sync(kFullWarp, keys[i] >= lowest);
    const uint32_t place = found + __popc(holders & ((1u << lane) - 1));
    if (keys[i] >= lowest && place < 32)
      scratch.candidates[place] = uint64_t{keys[i]} << 32 | ~(32 * i + lane);
    found += __popc(holders);
  }
  __syncwarp();
  const uint64_t own = scratch.candidates[lane];
  uint32_t rank = 0;
  for (uint32_t first = 0; first < min(found, 32); first += 16) {
#pragma unroll
    for (int i = 0; i < 16; ++i) rank += scratch.candidates[first + i] > own;
  }
  if (lane < found) scratch.ranked[rank] = {uint32_t(own >> 32), ~uint32_t(own)};
  __syncwarp();
  return found <= 32;
}

template <typename KeyOf>
__device__ __forceinline__ TopK quick_top_k(KeyOf key_of, uint32_t count, uint32_t top_k,
                                            SelectScratch& scratch) {
  const bool ranked = top_k <= 16 && count <= 512 &&
                      (count <= 64    ? rank_by_counting<2>(key_of, count, top_k, scratch)
                       : count <= 128 ? rank_by_counting<4>(key_of, count, top_k, scratch)
                       : count <= 256 ? rank_by_counting<8>(key_of, count, top_k, scratch)
                                      : rank_by_counting<16>(key_of, count, top_k, scratch));
  if (!ranked) return select_top_k(key_of, count, top_k);
  return {{lane_index() < top_k ? scratch.ranked[lane_index()] : Candidate{}, {}}};
}

}  // namespace moeloom
