// A stable counting sort of slots by expert.
//
// Each block owns a run of consecutive slots, and each of its warps a run within that. Only counts
// are accumulated with atomics, so the result does not depend on timing. A multiprocessor makes
// only about one scattered store a cycle, so even small batches are spread over many blocks. In a
// small batch each block counts all slots itself; in a large one count_slots runs first.
#include <cstdint>

#include "../common/launch.cuh"
#include "../common/scan.cuh"
#include "no_row.cuh"

namespace moeloom {

struct SortParams {
  const uint32_t* ids;     // [slots]; an id of `experts` or more gets no row
  uint32_t* block_counts;  // [blocks, experts rounded up to 4], or null without count_slots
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

// The warp's slots.
struct Run {
  uint64_t begin, end;

  __device__ __forceinline__ explicit Run(const SortParams& p)
      : begin(grid_warp_index() * p.warp_slots),
        end(min(begin + p.warp_slots, uint64_t{p.slots})) {}
};

// Adds every `step`-th slot of begin..end to the counts that `counts_for(slot)` gives.
template <int kLoadsInFlight, typename CountsFor>
__device__ __forceinline__ void count(const SortParams& p, uint64_t begin, uint64_t end,
                                      uint32_t step, CountsFor counts_for) {
#pragma unroll 1
  for (uint64_t first = begin; first < end; first += kLoadsInFlight * step) {
    const uint32_t left = end - first;
    uint32_t ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      ids[i] = i * step < left ? p.ids[first + i * step] : kNoRow;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (ids[i] < p.experts)
        atomicAdd(&counts_for(static_cast<uint32_t>(first) + i * step)[ids[i]], 1u);
    }
  }
}

__device__ __forceinline__ void clear(uint32_t* words, uint32_t count) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) words[i] = 0;
}

__device__ __forceinline__ void count_run(const SortParams& p, uint32_t* counts) {
  const Run run(p);
  count<4>(p, run.begin + lane_index(), run.end, 32, [=](uint32_t) { return counts; });
}

__device__ __forceinline__ uint32_t padded_experts(const SortParams& p) {
  return (p.experts + 3) & ~3u;
}

__device__ __forceinline__ void mark_padding(const SortParams& p, uint64_t row) {
  p.row_slots[row] = p.row_tokens[row] = p.row_experts[row] = kNoRow;
}

// Dynamic shared memory: one word for each padded expert.
extern "C" __global__ void __launch_bounds__(512) count_slots(const SortParams p) {
  extern __shared__ uint32_t shared[];
  clear(shared, padded_experts(p));
  __syncthreads();
  wait_for_inputs();
  count_run(p, shared);
  // Writing the rows whole brings them into L2, where place_slots's scattered writes are cheap.
  const Run run(p);
#pragma unroll 1
  for (uint64_t row = run.begin + lane_index(); row < run.end; row += 32) mark_padding(p, row);
  __syncthreads();
#pragma unroll 1
  for (uint32_t expert = threadIdx.x; expert < padded_experts(p); expert += blockDim.x) {
    p.block_counts[blockIdx.x * padded_experts(p) + expert] = shared[expert];
  }
}

// Adds up count_slots's counts of the blocks before this one, and of the blocks after it.
__device__ __forceinline__ void add_block_counts(const SortParams& p, uint32_t* earlier,
                                                 uint32_t* later) {
  constexpr int kLoadsInFlight = 16;
  const uint32_t quads = padded_experts(p) / 4;
  const uint32_t batches = (gridDim.x + kLoadsInFlight - 1) / kLoadsInFlight;
#pragma unroll 1
  for (uint32_t task = threadIdx.x; task < batches * quads; task += blockDim.x) {
    const uint32_t quad = task % quads, first = task / quads * kLoadsInFlight;
    uint4 counts[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      counts[i] = reinterpret_cast<const uint4*>(
          p.block_counts)[min(first + i, gridDim.x - 1) * quads + quad];
    }
    uint32_t before[4] = {}, after[4] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t words[4] = {counts[i].x, counts[i].y, counts[i].z, counts[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (first + i < blockIdx.x) before[j] += words[j];
        if (first + i > blockIdx.x && first + i < gridDim.x) after[j] += words[j];
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (before[j]) atomicAdd(&earlier[4 * quad + j], before[j]);
      if (after[j]) atomicAdd(&later[4 * quad + j], after[j]);
    }
  }
}

// The sum of `value` over the block's earlier threads; adds the whole block's sum to `carry`.
__device__ __forceinline__ uint32_t block_prefix(uint32_t value, uint32_t& carry) {
  __shared__ uint32_t warp_totals[32];
  const uint32_t inclusive = warp_inclusive_sum(value);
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
#pragma unroll 1
  for (uint32_t bit = 1; bit <= largest; bit *= 2) {
    const uint32_t set = __ballot_sync(kFullWarp, id & bit);
    lanes &= id & bit ? set : ~set;
  }
  return lanes;
}

// Dynamic shared memory: warps + 2 words for each expert.
extern "C" __global__ void __launch_bounds__(512, 1) place_slots(const SortParams p) {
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
  if (p.block_counts) {
    count_run(p, own);
    add_block_counts(p, earlier, later);
  } else {
    // Here a warp's run is 32 slots, so a slot's warp in the grid is slot / 32.
    const uint32_t first_warp = blockIdx.x * warps;
    count<16>(p, threadIdx.x, p.slots, blockDim.x, [=](uint32_t slot) {
      const uint32_t warp = slot / 32;
      return warp < first_warp           ? earlier
             : warp - first_warp < warps ? by_warp + (warp - first_warp) * p.experts
                                         : later;
    });
  }
  __syncthreads();

  uint32_t rows = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < p.experts; first += blockDim.x) {
    const uint32_t expert = first + threadIdx.x;
    uint32_t total = 0;
    if (expert < p.experts) {
#pragma unroll 4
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

  const Run run(p);
#pragma unroll 1
  for (uint64_t first = run.begin; first < run.end; first += 32) {
    const uint64_t slot = first + lane_index();
    const uint32_t id = slot < run.end ? p.ids[slot] : kNoRow;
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
      if (slot >= rows) mark_padding(p, slot);
    }
  }
}

}  // namespace moeloom
