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

// One compact body serves every count: these kernels run once, straight through, and are only
// quick while all of their code stays in the instruction cache.
template <typename KeyOf>
__device__ __forceinline__ TopK quick_top_k(KeyOf key_of, uint32_t count, uint32_t top_k,
                                            SelectScratch& scratch) {
  constexpr uint32_t kPerLane = 8, kBatch = 32 * kPerLane;
  const uint32_t lane = lane_index();
  uint32_t keys[kPerLane], best = kExcludedKey, better = 0, found = 0;
  const auto load = [&](uint32_t first) {
#pragma unroll
    for (uint32_t i = 0; i < kPerLane; ++i) keys[i] = key_of(min(first + 32 * i + lane, count - 1));
#pragma unroll
    for (uint32_t i = 0; i < kPerLane; ++i)
      keys[i] = first + 32 * i + lane < count ? keys[i] : kExcludedKey;
  };
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += kBatch) {
    load(first);
#pragma unroll
    for (uint32_t key : keys) best = max(best, key);
  }
  scratch.lane_best[lane] = best;
  scratch.candidates[lane] = 0;
  __syncwarp();
#pragma unroll
  for (uint32_t other : scratch.lane_best) better += other > best;
  // At least top_k lanes reach this, so no lower key can be chosen.
  const uint32_t lowest = __reduce_min_sync(kFullWarp, better < top_k ? best : kNanKey);
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += kBatch) {
    if (count > kBatch) load(first);
#pragma unroll
    for (uint32_t i = 0; i < kPerLane; ++i) {
      const uint32_t holders = __ballot_sync(kFullWarp, keys[i] >= lowest);
      const uint32_t place = found + __popc(holders & ((1u << lane) - 1));
      if (keys[i] >= lowest && place < 32)
        scratch.candidates[place] = uint64_t{keys[i]} << 32 | ~(first + 32 * i + lane);
      found += __popc(holders);
    }
  }
  if (found > 32 || top_k > 32) return take_best(RereadRanking<KeyOf>(key_of, count), top_k);
  __syncwarp();
  const uint64_t own = scratch.candidates[lane];
  uint32_t rank = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < found; first += 16) {
#pragma unroll
    for (int i = 0; i < 16; ++i) rank += scratch.candidates[first + i] > own;
  }
  if (lane < found) scratch.ranked[rank] = {uint32_t(own >> 32), ~uint32_t(own)};
  __syncwarp();
  return {{scratch.ranked[min(lane, top_k - 1)], {}}};
}

}  // namespace moeloom
