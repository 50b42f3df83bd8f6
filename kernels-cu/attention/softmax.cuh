// The running softmax of flash attention, for 16 rows in the layout of tensor-core sums.
#pragma once

#include <cmath>

#include "../common/tile.cuh"

namespace moeloom {

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// What is subtracted before exp2. A row that has seen no key has a maximum of -inf.
__device__ __forceinline__ float shift_for(float maximum) {
  return maximum == -INFINITY ? 0.0f : maximum;
}

// What turns a row's weighted sum into its output. A row that has seen no key gives zeros.
__device__ __forceinline__ float normalizer(float total) {
  return total == 0.0f ? 0.0f : 1.0f / total;
}

// Each lane has two rows, 8 apart. Maxima are in base-2 units, and totals are this lane's share.
struct RunningSoftmax {
  float maximum[2] = {-INFINITY, -INFINITY};
  float total[2] = {};
  // What the last `absorb` requires earlier sums to be multiplied by.
  float correction[2] = {};

  // Hides the scores of each row whose column is outside begin..end[row].
  template <int kBlocks>
  __device__ __forceinline__ static void mask(SumBlock (&scores)[kBlocks], int32_t begin,
                                              const int32_t (&end)[2]) {
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      const int32_t column = i / 8 * 16 + SumBlock::column(i % 8);
      if (column < begin || column >= end[i / 2 % 2]) scores[i / 8][i % 8] = -INFINITY;
    }
  }

  // Turns scores into weights: exp2(scale · score - the new maximum).
  template <int kBlocks>
  __device__ __forceinline__ void absorb(SumBlock (&scores)[kBlocks], float scale) {
    float best[2] = {-INFINITY, -INFINITY}, shift[2];
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      best[i / 2 % 2] = fmaxf(best[i / 2 % 2], scores[i / 8][i % 8]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(maximum[row], __fmul_rn(warp_max<4>(best[row]), scale));
      shift[row] = shift_for(raised);
      correction[row] = fast_exp2(maximum[row] - shift[row]);
      maximum[row] = raised;
      total[row] *= correction[row];
    }
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) {
      float& score = scores[i / 8][i % 8];
      score = fast_exp2(fmaf(score, scale, -shift[i / 2 % 2]));
      total[i / 2 % 2] += score;
    }
  }

  template <int kBlocks>
  __device__ __forceinline__ void correct(SumBlock (&sums)[kBlocks]) const {
    // Late in a long context the maxima rarely rise.
    if (__all_sync(kFullWarp, correction[0] == 1.0f && correction[1] == 1.0f)) return;
    scale_rows(sums, correction);
  }

  template <int kBlocks>
  __device__ __forceinline__ void normalize(SumBlock (&sums)[kBlocks]) const {
    scale_rows(sums, {normalizer(warp_sum<4>(total[0])), normalizer(warp_sum<4>(total[1]))});
  }

 private:
  template <int kBlocks>
  __device__ __forceinline__ static void scale_rows(SumBlock (&sums)[kBlocks],
                                                    const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < 8 * kBlocks; ++i) sums[i / 8][i % 8] *= factor[i / 2 % 2];
  }
};

}  // namespace moeloom
