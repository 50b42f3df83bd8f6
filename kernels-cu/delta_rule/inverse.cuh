// The inverse of a chunk's unit lower triangular system, by four warps.
#pragma once

#include "record.cuh"

namespace moeloom {

// A block as f16 values and their f16 rounding errors. Similar keys make the system's entries
// cancel, so its products need nearly the precision of f32.
struct SplitBlock {
  uint32_t high[4], low[4];

  __device__ __forceinline__ void set(int i, float2 pair) {
    high[i] = pack_pair<f16>(pair.x, pair.y);
    const float2 rounded = unpack_pair<f16>(high[i]);
    low[i] = pack_pair<f16>(pair.x - rounded.x, pair.y - rounded.y);
  }

  __device__ __forceinline__ static SplitBlock left(const SumBlock& sums, float sign = 1.0f) {
    SplitBlock block;
#pragma unroll
    for (int i = 0; i < 4; ++i) block.set(i, {sign * sums[2 * i], sign * sums[2 * i + 1]});
    return block;
  }

  // sums += this · right.
  __device__ __forceinline__ void multiply(const SplitBlock& right, SumBlock& sums) const {
    mma_block<f16>(sums, low, right.high);
    mma_block<f16>(sums, high, right.low);
    mma_block<f16>(sums, high, right.high);
  }
};

struct System {
  // columns[j][i] is entry (i, j), for j < i. The padding avoids bank conflicts.
  alignas(16) float columns[kChunk][kChunk + 8];

  // The warp that wrote a diagonal block replaces it by its inverse, a column for each lane.
  __device__ __forceinline__ void invert_diagonal_block(uint32_t block) {
    const uint32_t first = 16 * block, own = lane_index() % 16;
    float solution[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) solution[i] = own == i ? 1.0f : 0.0f;
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 15; ++j) {
      const auto column = Vector<float, 16>::load(&columns[first + j][first]);
#pragma unroll
      for (int i = j + 1; i < 16; ++i) solution[i] = fmaf(-column[i], solution[j], solution[i]);
    }
    __syncwarp();
    if (lane_index() < 16) {
      Vector<float, 16>::rounded([&](int i) {
        return solution[i];
      }).store(&columns[first + own][first]);
    }
  }

  // Calls visit(column, block) for one row of the inverse's blocks, from the diagonal leftwards.
  // With L the system and X its inverse, X[row][j] = -(Σ X[row][m] · L[m][j] for m > j) · X[j][j].
  // The diagonal blocks must have been inverted.
  template <typename Visit>
  __device__ __forceinline__ void for_each_inverse_block(uint32_t row, Visit visit) const {
    SumBlock sums[kChunkBlocks] = {};
#pragma unroll
    for (int j = kChunkBlocks - 1; j >= 0; --j) {
      if (j > row) continue;
      SumBlock inverse = {};
      if (j == row) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          inverse[e] = columns[16 * j + SumBlock::column(e)][16 * j + SumBlock::row(e)];
        }
      } else {
        SplitBlock::left(sums[j], -1.0f).multiply(right(j, j), inverse);
      }
      const SplitBlock solved = SplitBlock::left(inverse);
#pragma unroll
      for (int later = j - 1; later >= 0; --later) solved.multiply(right(j, later), sums[later]);
      visit(j, inverse);
    }
  }

 private:
  __device__ __forceinline__ SplitBlock right(int row, int column) const {
    SplitBlock block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* entries = columns[16 * column + i / 2 * 8 + lane_index() / 4];
      block.set(i, *reinterpret_cast<const float2*>(entries + 16 * row + i % 2 * 8 +
                                                    lane_index() % 4 * 2));
    }
    return block;
  }
};

}  // namespace moeloom
