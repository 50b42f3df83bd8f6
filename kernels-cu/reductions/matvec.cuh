// A matrix times a vector, summed in the defined order of lanes.cuh.
#pragma once

#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "../quantized/formats.cuh"
#include "lanes.cuh"

namespace moeloom {

constexpr uint32_t kPrefetchBytes = 32 << 10;

struct MatvecParams {
  const void* weights;
  uint64_t row_stride;  // in elements, or in bytes of quantised weights
  const void* x;
  void* output;
  uint64_t output_stride;
  uint32_t rows;
  uint32_t width;
  uint32_t output_is_f32;
  // Adds to the output.
  uint32_t accumulates;
  Scales scales;
};

// N is 1, with a block to a row, or 8, with a warp to a row.
template <typename T, int N, int kLoadsInFlight, typename Format = Plain>
__device__ __forceinline__ void matvec(const MatvecParams& p) {
  __shared__ alignas(16) float lanes[N][kLanes];
  const uint32_t row_in_block = threadIdx.x * N / kLanes, lane = threadIdx.x * N % kLanes;
  const uint64_t row = uint64_t{blockIdx.x} * (blockDim.x * N / kLanes) + row_in_block;
  if (row >= p.rows) return;
  constexpr bool kIsPlain = std::is_same_v<Format, Plain>;
  using Stored = std::conditional_t<kIsPlain, T, char>;
  const Stored* weights = static_cast<const Stored*>(p.weights) + row * p.row_stride;
  if (lane == 0) {
    const uint32_t early = min(p.width, kPrefetchBytes / uint32_t{sizeof(T)});
    if constexpr (kIsPlain) {
      prefetch_range(weights, early * sizeof(T));
    } else {
      prefetch_range(weights, early / 256 * Format::kBytesPer256);
    }
  }
  wait_for_inputs();

  // Adding -0 changes nothing, not even a zero's sign.
  float earlier = -0.0f;
  if (p.accumulates && lane == 0) {
    earlier = Parameters{p.output, p.output_is_f32}.load<T, 1>(row * p.output_stride)[0];
  }

  float sums[N] = {};
  const T* x = static_cast<const T*>(p.x) + lane;
  if (kIsPlain) weights += lane;
  for (int64_t left = int64_t{p.width} - lane; left > 0; left -= kLoadsInFlight * kLanes) {
    const int here = min(left, int64_t{kLoadsInFlight * kLanes});
    Vector<std::conditional_t<kIsPlain, T, float>, N> loaded[kLoadsInFlight];
    Vector<T, N> factors[kLoadsInFlight];
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
      if constexpr (!kIsPlain) {
        // A step past the end repeats the first, since a branch would hold back the later loads.
        const uint32_t ahead = step * kLanes < here ? step * kLanes : 0;
        loaded[step] =
            decode_at<Format, N>({weights, p.scales.row(0, row)}, p.width - left + ahead);
        factors[step] = Vector<T, N>::load(x + ahead);
      } else if (step * kLanes < here) {
        loaded[step] = Vector<T, N>::load(weights + step * kLanes);
        factors[step] = Vector<T, N>::load(x + step * kLanes);
      }
    }
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (step * kLanes < here) sums[i] = fmaf(loaded[step][i], factors[step][i], sums[i]);
      }
    }
    if (kIsPlain) weights += kLoadsInFlight * kLanes;
    x += kLoadsInFlight * kLanes;
  }

  const float sum = sum_lanes(sums, lanes[row_in_block]) + earlier;
  if (lane > 0) return;
  if (p.output_is_f32) {
    static_cast<float*>(p.output)[row * p.output_stride] = sum;
  } else {
    static_cast<T*>(p.output)[row * p.output_stride] = from_float<T>(sum);
  }
}

}  // namespace moeloom
