// The portable GEMM's arithmetic: four warps multiply a 128×128 tile, 128 bytes of the sum at a
// step. 16-bit types use mma.sync, and f32 uses fused multiply-adds. Both sum in order.
#pragma once

#include "../common/mma.cuh"
#include "../common/warp.cuh"

namespace moeloom {

constexpr int kPortableThreads = 128;
constexpr int kPortableSide = 128;
constexpr uint32_t kOperandBytes = kPortableSide * 128;
constexpr int kCopyPasses = kOperandBytes / 16 / kPortableThreads;

// The bytes in a line of an operand's tile: a step of the sum, or the tile's whole side.
template <typename T, Major kMajor>
constexpr uint32_t kLineBytes = kMajor == Major::kDepth ? 128 : kPortableSide * sizeof(T);

template <typename Copy>
__device__ __forceinline__ void copy_all(Copy copy) {
#pragma unroll
  for (int pass = 0; pass < kCopyPasses; ++pass) copy(pass);
}

// Warps form a 2×2 grid of 64×64 squares.
template <typename T, Major kRows, Major kFeatures>
struct TileSums {
  float sums[4][8][4] = {};

  // Also calls copy(0) to copy(kCopyPasses - 1), spread out so that they hide behind the products.
  template <bool kFewRows, typename Copy>
  __device__ __forceinline__ void add_step(uint32_t rows, uint32_t features, Copy copy) {
    add_blocks<kFewRows ? 1 : 4>(rows, features, copy);
  }

  // Calls visit(row, feature, sums) for each run of neighbouring features that this thread has.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      const uint32_t row = first_row() + i / 32 * 16 + i / 2 % 2 * 8 + lane_index() / 4;
      const uint32_t feature = first_feature() + i / 4 % 8 * 8 + lane_index() % 4 * 2;
      const float pair[] = {sums[i / 32][i / 4 % 8][i % 4], sums[i / 32][i / 4 % 8][i % 4 + 1]};
      visit(row, feature, pair);
    }
  }

 private:
  __device__ __forceinline__ static uint32_t first_row() { return threadIdx.x / 64 * 64; }
  __device__ __forceinline__ static uint32_t first_feature() { return threadIdx.x / 32 % 2 * 64; }

  // Sixteen lines of an operand from `first` on, over one slice of 16 of the sum, in the order of
  // quarters that `mma` takes for its first operand, or for two of its second.
  template <Major kMajor, bool kIsFirst>
  __device__ __forceinline__ static void load(uint32_t (&fragment)[4], uint32_t operand,
                                              uint32_t first, uint32_t slice) {
    const uint32_t lane = lane_index(), line_half = kIsFirst ? lane / 8 % 2 : lane / 16,
                   sum_half = kIsFirst ? lane / 16 : lane / 8 % 2;
    if constexpr (kMajor == Major::kDepth) {
      load_matrices(fragment, operand + first * 128 +
                                  swizzled(8 * line_half + lane % 8, 2 * slice + sum_half));
    } else {
      load_matrices<true>(fragment,
                          operand + slice * 16 * 256 +
                              swizzled(8 * sum_half + lane % 8, first / 8 + line_half, 256));
    }
  }

  template <int kBlocks, typename Copy>
  __device__ __forceinline__ void add_blocks(uint32_t rows, uint32_t features, Copy copy) {
    uint32_t a[2][kBlocks][4], b[2][4][4];
    const auto load_slice = [&](int slice) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        load<kRows, true>(a[slice % 2][i], rows, first_row() + 16 * i, slice);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        load<kFeatures, false>(b[slice % 2][j], features, first_feature() + 16 * j, slice);
    };
    load_slice(0);
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      if (slice < 3) load_slice(slice + 1);
      copy(2 * slice), copy(2 * slice + 1);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const auto& columns = b[slice % 2][j / 2];
#pragma unroll
        for (int i = 0; i < kBlocks; ++i)
          mma<T>(sums[i][j], a[slice % 2][i], columns[j % 2 * 2], columns[j % 2 * 2 + 1]);
      }
    }
  }
};

// A thread has 8 rows and 16 features, spread so that its warp's loads avoid bank conflicts.
template <Major kRows, Major kFeatures>
struct TileSums<float, kRows, kFeatures> {
  float sums[8][16] = {};

  template <bool kFewRows, typename Copy>
  __device__ __forceinline__ void add_step(uint32_t rows, uint32_t features, Copy copy) {
    copy_all(copy);
    add_rows<kFewRows ? 1 : 8>(rows, features);
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      const float sum[] = {sums[i / 16][i % 16]};
      visit(place<kRows, 16>(threadIdx.x / 8, i / 16), place<kFeatures, 8>(threadIdx.x % 8, i % 16),
            sum);
    }
  }

 private:
  // Where item `i` of `thread` lies along a side that kThreads threads share.
  template <Major kMajor, int kThreads>
  __device__ __forceinline__ static uint32_t place(uint32_t thread, int i) {
    return kMajor == Major::kDepth ? thread + kThreads * i
                                   : 4 * (thread + kThreads * (i / 4)) + i % 4;
  }

  // values[i][k]: items 4·quad + i, at steps 4·slice + k of the sum.
  template <Major kMajor, int kThreads>
  __device__ __forceinline__ static void load(float (&values)[4][4], uint32_t operand,
                                              uint32_t thread, int quad, uint32_t slice) {
    constexpr bool kByItem = kMajor == Major::kDepth;
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const uint32_t item = place<kMajor, kThreads>(thread, 4 * quad + line);
      const uint32_t offset =
          kByItem ? swizzled(item, slice) : swizzled(4 * slice + line, item / 4, 512);
      const auto chunk = __builtin_bit_cast(Vector<float>, load_shared_chunk(operand + offset));
#pragma unroll
      for (int i = 0; i < 4; ++i) (kByItem ? values[line][i] : values[i][line]) = chunk[i];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add_rows(uint32_t rows, uint32_t features) {
#pragma unroll 1
    for (uint32_t slice = 0; slice < 8; ++slice) {
      float a[2][4][4], b[4][4];
#pragma unroll
      for (int quad = 0; 4 * quad < kCount; ++quad)
        load<kRows, 16>(a[quad], rows, threadIdx.x / 8, quad, slice);
#pragma unroll
      for (int quad = 0; quad < 4; ++quad) {
        load<kFeatures, 8>(b, features, threadIdx.x % 8, quad, slice);
#pragma unroll
        for (int term = 0; term < 16 * kCount; ++term) {
          const int k = term / (4 * kCount), i = term / 4 % kCount, j = term % 4;
          sums[i][4 * quad + j] = fmaf(a[i / 4][i % 4][k], b[j][k], sums[i][4 * quad + j]);
        }
      }
    }
  }
};

}  // namespace moeloom
