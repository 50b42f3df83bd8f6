// Top-k selection with the result of select_top_k in half the instructions, for a small k.
//
// At least k keys reach the k-th largest of the lanes' maxima, and usually only a few more do.
// Those go on a shortlist in shared memory, where each finds its rank by counting.
#pragma once

#include "../common/scan.cuh"
#include "select.cuh"

namespace moeloom {

constexpr uint32_t kShortlistMostChoices = 16;

// A warp's scratch. An entry is a key above its inverted id, so entries compare in rank order.
struct Shortlist {
  uint64_t entries[32];
  uint64_t ranked[32];
};

// Returns false, in every lane, if ties make the list too long.
template <int kPerLane, typename KeyOf>
__device__ __forceinline__ bool select_by_shortlist(KeyOf key_of, uint32_t count, uint32_t top_k,
                                                    Shortlist& list, TopK& top) {
  uint32_t keys[kPerLane], lane_max = kExcludedKey, threshold = 0;
  load_keys(keys, key_of, count);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) lane_max = max(lane_max, keys[i]);
#pragma unroll 4
  for (uint32_t rank = 0; rank < top_k; ++rank) {
    threshold = __reduce_max_sync(kFullWarp, lane_max);
    lane_max = lane_max == threshold ? kExcludedKey : lane_max;
  }
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own += keys[i] >= threshold;
  const uint32_t end = warp_inclusive_sum(own), length = __shfl_sync(kFullWarp, end, 31);
  if (length > 32) return false;

  uint64_t* next = list.entries + (end - own);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (keys[i] >= threshold) *next++ = uint64_t{keys[i]} << 32 | ~(i * 32 + lane_index());
  }
  if (lane_index() >= length) list.entries[lane_index()] = 0;
  __syncwarp();
  const uint64_t entry = list.entries[lane_index()];
  uint32_t rank = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < length; first += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rank += list.entries[first + i] > entry;
  }
  if (lane_index() < length) list.ranked[rank] = entry;
  __syncwarp();
  const uint64_t chosen = list.ranked[min(lane_index(), top_k - 1)];
  top = {{{static_cast<uint32_t>(chosen >> 32), ~static_cast<uint32_t>(chosen)}}};
  return true;
}

}  // namespace moeloom
