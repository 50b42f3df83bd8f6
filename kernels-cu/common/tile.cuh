// Swizzled tiles of 16-bit elements in shared memory, and their mma fragments.
#pragma once

#include "async_copy.cuh"
#include "mma.cuh"
#include "warp.cuh"

namespace moeloom {

// Rows of kWidth elements, a multiple of 64. It is read in blocks of 16 rows by 16 columns.
template <int kWidth>
struct Tile {
  static constexpr uint32_t kPitch = 2 * kWidth;
  static constexpr uint32_t kChunks = kWidth / 8;

  uint32_t address;

  // Starts filling kRows rows, as thread `thread` of kThreads. `row_at(row)` gives a row's first
  // element. Rows from `rows` on and columns from `width` on are zeros, and are not read.
  template <int kRows, int kThreads, typename RowAt>
  __device__ __forceinline__ void fill(uint32_t thread, RowAt row_at, uint32_t rows,
                                       uint32_t width) const {
    static_assert(kThreads % kChunks == 0 && kRows * kChunks % kThreads == 0);
    const uint32_t chunk = thread % kChunks;
    const uint32_t valid_rows = chunk * 8 < width ? rows : 0;
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / kChunks) {
      const uint32_t row = first + thread / kChunks;
      copy_chunk_async(address + swizzled(row, chunk, kPitch), row_at(row) + chunk * 8,
                       row < valid_rows);
    }
  }

  // A block as the left operand of `mma`, summed along its columns.
  __device__ __forceinline__ void left(uint32_t (&fragment)[4], uint32_t row_block,
                                       uint32_t column_block) const {
    load_matrices(fragment, block_address(row_block, column_block));
  }

  // A block as two right operands, summed along its columns. See `mma_block`.
  __device__ __forceinline__ void right(uint32_t (&fragment)[4], uint32_t row_block,
                                        uint32_t column_block) const {
    uint32_t loaded[4];
    left(loaded, row_block, column_block);
    as_right(fragment, loaded);
  }

  // A block as two right operands, summed along its rows.
  __device__ __forceinline__ void right_transposed(uint32_t (&fragment)[4], uint32_t row_block,
                                                   uint32_t column_block) const {
    load_matrices<true>(fragment, block_address(row_block, column_block));
  }

  // Reorders a block from the left operand's layout to the right operands'.
  __device__ __forceinline__ static void as_right(uint32_t (&right)[4], const uint32_t (&left)[4]) {
    right[0] = left[0], right[1] = left[2], right[2] = left[1], right[3] = left[3];
  }

 private:
  __device__ __forceinline__ uint32_t block_address(uint32_t row_block,
                                                    uint32_t column_block) const {
    // The swizzle repeats every 64 columns, so most of this folds into the instruction's offset.
    const uint32_t lane = lane_index();
    return address + swizzled(lane % 16, column_block % 4 * 2 + lane / 16, kPitch) +
           row_block * 16 * kPitch + column_block / 4 * 128;
  }
};

// The f32 sums of a 16×16 block: `mma`'s layout for columns 0-7, then for columns 8-15.
struct SumBlock {
  float halves[2][4];

  __device__ __forceinline__ float& operator[](int i) { return halves[i / 4][i % 4]; }
  __device__ __forceinline__ float operator[](int i) const { return halves[i / 4][i % 4]; }

  // Where this lane's sum `i` lies in the block.
  __device__ __forceinline__ static uint32_t row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
  __device__ __forceinline__ static uint32_t column(int i) {
    return lane_index() % 4 * 2 + i % 2 + i / 4 * 8;
  }

  // Rounds the block into a left operand.
  template <typename T>
  __device__ __forceinline__ void round_into(uint32_t (&left)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) left[i] = pack_pair<T>((*this)[2 * i], (*this)[2 * i + 1]);
  }
};

// sums += left · rightᵀ, for 16×16 blocks.
template <typename T>
__device__ __forceinline__ void mma_block(SumBlock& sums, const uint32_t (&left)[4],
                                          const uint32_t (&right)[4]) {
  mma<T>(sums.halves[0], left, right[0], right[1]);
  mma<T>(sums.halves[1], left, right[2], right[3]);
}

}  // namespace moeloom
