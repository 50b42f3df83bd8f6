// A stable counting sort of slots by expert.
//
// Each block owns a run of consecutive slots, and each of its warps a run within that. Only counts
// are accumulated with atomics, so the result does not depend on timing. With several blocks,
// count_slots runs first; a single block of place_slots needs nothing before it.
#include <cstdint>

#include "../common/launch.cuh"
#include "../common/warp.cuh"
#include "no_row.cuh"

namespace moeloom {

struct SortParams {
  const uint32_t* ids;     // [slots]; an id of `experts` or more gets no row
  uint32_t* block_counts;  // [blocks, experts]
  uint32_t* offsets;       // [experts + 1]
  uint32_t* slot_rows;
  uint32_t* row_slots;
  uint32_t* row_tokens;
  uint32_t* row_experts;
  uint32_t slots;
  uint32_t experts;
  uint32_t top_k;
  uint32_t warp_slots;  // the length of a warp's run, a multiple of 32
};

// Calls visit(slot, id) for the warp's run, 32 slots at a time and in order, in all lanes.
template <typename Visit>
__device__ __forceinline__ void for_each_slot(const SortParams& p, Visit visit) {
  constexpr int kLoadsInFlight = 4;
  const uint64_t begin = grid_warp_index() * p.warp_slots;
  const uint64_t end = min(begin + p.warp_slots, static_cast<uint64_t>(p.slots));
  for (uint64_t first = begin; first < end; first += 32 * kLoadsInFlight) {
    uint32_t ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint64_t slot = first + i * 32 + lane_index();
      ids[i] = slot < end ? p.ids[slot] : kNoRow;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * 32 < end) visit(first + i * 32 + lane_index(), ids[i]);
    }
  }
}

__device__ __forceinline__ void clear(uint32_t* words, uint32_t count) {
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) words[i] = 0;
}

__device__ __forceinline__ void count_run(const SortParams& p, uint32_t* counts) {
  for_each_slot(p, [&](uint64_t, uint32_t id) {
    if (id < p.experts) atomicAdd(&counts[id], 1u);
  });
}

// Dynamic shared memory: one word for each expert.
extern "C" __global__ void __launch_bounds__(1024) count_slots(const SortParams p) {
  extern __shared__ uint32_t shared[];
  clear(shared, p.experts);
  __syncthreads();
  wait_for_inputs();
  count_run(p, shared);
  __syncthreads();
  for (uint32_t expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
    p.block_counts[blockIdx.x * p.experts + expert] = shared[expert];
  }
}

// Adds up each expert's slots in the blocks before this one, and in the blocks after it.
__device__ __forceinline__ void count_other_blocks(const SortParams& p, uint32_t* earlier,
                                                   uint32_t* later) {
  // When experts are fewer than threads, several threads share an expert's blocks.
  const uint32_t sharers = max(blockDim.x / p.experts, 1u);
  for (uint32_t task = threadIdx.x; task < sharers * p.experts; task += blockDim.x) {
    const uint32_t expert = task % p.experts;
    uint32_t before = 0, after = 0;
#pragma unroll 16
    for (uint32_t block = task / p.experts; block < gridDim.x; block += sharers) {
      const uint32_t count = p.block_counts[block * p.experts + expert];
      before += block < blockIdx.x ? count : 0;
      after += block > blockIdx.x ? count : 0;
    }
    atomicAdd(&earlier[expert], before);
    atomicAdd(&later[expert], after);
  }
}

// The sum of `value` over the block's earlier threads; adds the whole block's sum to `carry`.
__device__ __forceinline__ uint32_t block_prefix(uint32_t value, uint32_t& carry) {
  __shared__ uint32_t warp_totals[32];
  uint32_t inclusive = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t below = __shfl_up_sync(kFullWarp, inclusive, distance);
    if (lane_index() >= distance) inclusive += below;
  }
  const uint32_t warp = threadIdx.x / 32;
  if (lane_index() == 31) warp_totals[warp] = inclusive;
  __syncthreads();
  const uint32_t total = lane_index() < blockDim.x / 32 ? warp_totals[lane_index()] : 0;
  const uint32_t before = carry + __reduce_add_sync(kFullWarp, lane_index() < warp ? total : 0);
  carry += __reduce_add_sync(kFullWarp, total);
  __syncthreads();
  return before + inclusive - value;
}

// The lanes that hold the same id as this one, for ids up to `largest`.
__device__ __forceinline__ uint32_t lanes_with_same(uint32_t id, uint32_t largest) {
  uint32_t lanes = kFullWarp;
  for (uint32_t bit = 1; bit <= largest; bit *= 2) {
    const uint32_t set = __ballot_sync(kFullWarp, id & bit);
    lanes &= id & bit ? set : ~set;
  }
  return lanes;
}

// Dynamic shared memory: warps + 2 words for each expert.
extern "C" __global__ void __launch_bounds__(1024, 1) place_slots(const SortParams p) {
  extern __shared__ uint32_t shared[];
  const uint32_t warps = blockDim.x / 32;
  // Each expert's slots before this block, which then becomes the block's first row for it.
  uint32_t* earlier = shared;
  uint32_t* later = shared + p.experts;
  // Each warp's counts, which then become its next rows, counted from the block's first.
  uint32_t* by_warp = later + p.experts;
  uint32_t* own = by_warp + threadIdx.x / 32 * p.experts;
  clear(shared, (warps + 2) * p.experts);
  __syncthreads();
  wait_for_inputs();
  if (gridDim.x > 1) count_other_blocks(p, earlier, later);
  count_run(p, own);
  __syncthreads();

  uint32_t rows = 0;
  for (uint32_t first = 0; first < p.experts; first += blockDim.x) {
    const uint32_t expert = first + threadIdx.x;
    uint32_t total = 0;
    if (expert < p.experts) {
#pragma unroll 8
      for (uint32_t warp = 0; warp < warps; ++warp) {
        const uint32_t count = by_warp[warp * p.experts + expert];
        by_warp[warp * p.experts + expert] = total;
        total += count;
      }
      total += earlier[expert] + later[expert];
    }
    const uint32_t offset = block_prefix(total, rows);
    if (expert < p.experts) {
      earlier[expert] += offset;
      if (blockIdx.x == 0) p.offsets[expert] = offset;
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) p.offsets[p.experts] = rows;
  __syncthreads();

  for_each_slot(p, [&](uint64_t slot, uint32_t id) {
    const bool routed = id < p.experts;
    const uint32_t peers = lanes_with_same(min(id, p.experts), p.experts);
    const uint32_t rank = __popc(peers & ((1u << lane_index()) - 1));
    const uint32_t row = routed ? earlier[id] + own[id] + rank : kNoRow;
    __syncwarp();
    if (routed && rank == 0) own[id] += __popc(peers);
    __syncwarp();
    if (routed) {
      p.row_slots[row] = slot;
      p.row_tokens[row] = static_cast<uint32_t>(slot) / p.top_k;
      p.row_experts[row] = id;
    }
    if (slot < p.slots) {
      p.slot_rows[slot] = row;
      // There are as many rows as slots, so the same threads cover the padding rows.
      if (slot >= rows) p.row_slots[slot] = p.row_tokens[slot] = p.row_experts[slot] = kNoRow;
    }
  });
}

}  // namespace moeloom
