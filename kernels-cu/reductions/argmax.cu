// Each row's first maximum. The blocks that share a row meet in a cluster's shared memory on
// Hopper, and in the stream's sync words elsewhere.

#include "../common/barrier.cuh"
#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "../common/warp.cuh"

namespace moeloom {

constexpr int kMostThreads = 512;
constexpr int kMostWarps = kMostThreads / 32;
constexpr int kLargestCluster = 8;
// As many as fit beside the rest in the registers of two blocks to a multiprocessor.
constexpr int kLoadsInFlight = 10;

enum class Answer : uint32_t { kI32, kI64, kPair };

struct Meeting {
  unsigned long long key;
  uint32_t arrivals;
};

struct ArgmaxParams {
  const void* logits;
  uint64_t row_stride;
  void* output;
  uint64_t output_stride;
  // One for each row, or null if a row's blocks are one cluster.
  Meeting* meetings;
  uint32_t width;
  uint32_t blocks_per_row;
  // The vectors of a row that each block reads.
  uint32_t share;
  Answer answer;
};

// A value and its index as one integer, which is larger for the better candidate.
using Key = unsigned long long;

__device__ __forceinline__ Key make_key(float value, uint32_t index) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return Key{bits >> 31 ? ~bits : bits | 0x80000000u} << 32 | ~index;
}

__device__ __forceinline__ Key warp_best(Key key) {
  const uint32_t value = __reduce_max_sync(kFullWarp, static_cast<uint32_t>(key >> 32));
  const uint32_t index = key >> 32 == value ? static_cast<uint32_t>(key) : 0;
  return Key{value} << 32 | __reduce_max_sync(kFullWarp, index);
}

__device__ __forceinline__ void write_answer(const ArgmaxParams& p, uint32_t row, Key key) {
  const uint32_t index = ~static_cast<uint32_t>(key), value = key >> 32;
  const uint64_t place = row * p.output_stride;
  if (p.answer == Answer::kI32) {
    static_cast<int32_t*>(p.output)[place] = index;
  } else if (p.answer == Answer::kI64) {
    static_cast<int64_t*>(p.output)[place] = index;
  } else {
    float* pair = static_cast<float*>(p.output) + place;
    pair[0] = __uint_as_float(value >> 31 ? value ^ 0x80000000u : ~value);
    pair[1] = index;
  }
}

// One block's part of a row: aligned vectors, and for the first block the loose ends.
template <typename T>
struct Part {
  static constexpr int N = kVectorWidth<T>;
  const T* row;
  uint32_t width, lead, vectors, first, end;

  __device__ __forceinline__ Part(const ArgmaxParams& p, uint32_t row_index, uint32_t rank)
      : row(static_cast<const T*>(p.logits) + row_index * p.row_stride), width(p.width) {
    lead = min(width, static_cast<uint32_t>(-reinterpret_cast<uint64_t>(row) % 16 / sizeof(T)));
    vectors = (width - lead) / N;
    first = min(vectors, rank * p.share);
    end = min(vectors, first + p.share);
  }

  // A thread meets its elements in rising order, so keeping only what is greater keeps the first.
  __device__ __forceinline__ Key scan(bool takes_ends) const {
    float best = -INFINITY;
    uint32_t best_index = 0;
    const auto consider = [&](float value, uint32_t index) {
      if (value > best) best = value, best_index = index;
    };
    if (takes_ends && threadIdx.x < lead) consider(to_float(row[threadIdx.x]), threadIdx.x);
    for (uint32_t base = first + threadIdx.x; base < end; base += kLoadsInFlight * blockDim.x) {
      Vector<T> loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        // Past the end it meets the last vector again, which changes nothing.
        loaded[i] = Vector<T>::load(row + (lead + min(base + i * blockDim.x, end - 1) * N));
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t index = lead + min(base + i * blockDim.x, end - 1) * N;
#pragma unroll
        for (int j = 0; j < N; ++j) consider(loaded[i][j], index + j);
      }
    }
    const uint32_t tail = lead + vectors * N;
    if (takes_ends && threadIdx.x < width - tail) {
      consider(to_float(row[tail + threadIdx.x]), tail + threadIdx.x);
    }
    return make_key(best, best_index);
  }
};

// The best of `count` keys, each at the start of a slot, in every lane of the calling warp.
__device__ __forceinline__ Key best_of(const ulonglong2* slots, uint32_t count) {
  Key key = 0;
  for (uint32_t slot = lane_index(); slot < count; slot += 32) key = max(key, slots[slot].x);
  return warp_best(key);
}

// Gives `key` to the row's meeting. The last block to come takes the best, and clears the meeting.
__device__ __forceinline__ bool meet(Meeting& meeting, uint32_t blocks, Key& key) {
  atomicMax(&meeting.key, key);
  __threadfence();
  if (atomicInc(&meeting.arrivals, blocks - 1) != blocks - 1) return false;
  __threadfence();
  key = atomicExch(&meeting.key, 0);
  return true;
}

template <typename T>
__device__ void argmax(const ArgmaxParams& p) {
  __shared__ ulonglong2 slots[kLargestCluster * kMostWarps];
  const uint32_t row = blockIdx.x / p.blocks_per_row, rank = blockIdx.x % p.blocks_per_row;
  const uint32_t warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const Part<T> part(p, row, rank);
  if (threadIdx.x == 0) {
    const uint32_t vectors = min(part.end - part.first, kLoadsInFlight * blockDim.x);
    prefetch_range(part.row + (part.lead + part.first * part.N), 16 * vectors);
  }
#if __CUDA_ARCH__ >= 900
  if (p.blocks_per_row > 1 && !p.meetings) {
    __shared__ uint64_t barrier_word;
    const Barrier arrived{shared_address(&barrier_word)};
    if (threadIdx.x == 0) arrived.init(p.blocks_per_row * warps);
    sync_cluster();
    wait_for_inputs();
    const Key key = warp_best(part.scan(rank == 0));
    if (lane_index() == 0) {
      const uint4 bits = {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)};
      send_to_block(0, shared_address(&slots[rank * warps + warp]), bits, arrived);
    }
    if (rank > 0 || warp > 0) return;
    arrived.wait(0);
    const Key best = best_of(slots, p.blocks_per_row * warps);
    if (threadIdx.x == 0) write_answer(p, row, best);
    return;
  }
#endif
  wait_for_inputs();
  const Key key = warp_best(part.scan(rank == 0));
  if (lane_index() == 0) slots[warp].x = key;
  __syncthreads();
  if (warp > 0) return;
  Key best = best_of(slots, warps);
  if (threadIdx.x == 0 && (!p.meetings || meet(p.meetings[row], p.blocks_per_row, best))) {
    write_answer(p, row, best);
  }
}

MOELOOM_FLOAT_KERNELS(argmax, ArgmaxParams, kMostThreads, 2)

}  // namespace moeloom
