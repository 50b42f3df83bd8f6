// A matrix times a vector, summed in the defined order of lanes.cuh.

#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "lanes.cuh"

namespace moeloom {

constexpr uint32_t kPrefetchBytes = 32 << 10;

struct MatvecParams {
  const void* weights;
  uint64_t row_stride;
  const void* x;
  void* output;
  uint64_t output_stride;
  uint32_t rows;
  uint32_t width;
  uint32_t output_is_f32;
  // Adds to the output.
  uint32_t accumulates;
};

// N is 1, with a block to a row, or 8, with a warp to a row.
template <typename T, int N, int kLoadsInFlight>
__device__ __forceinline__ void matvec(const MatvecParams& p) {
  __shared__ alignas(16) float lanes[N][kLanes];
  const uint32_t row_in_block = threadIdx.x * N / kLanes, lane = threadIdx.x * N % kLanes;
  const uint64_t row = uint64_t{blockIdx.x} * (blockDim.x * N / kLanes) + row_in_block;
  if (row >= p.rows) return;
  const T* weights = static_cast<const T*>(p.weights) + row * p.row_stride;
  if (lane == 0)
    prefetch_range(weights, min(p.width, kPrefetchBytes / uint32_t{sizeof(T)}) * sizeof(T));
  wait_for_inputs();

  // Adding -0 changes nothing, not even a zero's sign.
  float earlier = -0.0f;
  if (p.accumulates && lane == 0) {
    earlier = Parameters{p.output, p.output_is_f32}.load<T, 1>(row * p.output_stride)[0];
  }

  float sums[N] = {};
  const T* x = static_cast<const T*>(p.x) + lane;
  weights += lane;
  for (int64_t left = int64_t{p.width} - lane; left > 0; left -= kLoadsInFlight * kLanes) {
    const int here = min(left, int64_t{kLoadsInFlight * kLanes});
    Vector<T, N> loaded[kLoadsInFlight], factors[kLoadsInFlight];
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
      if (step * kLanes < here) {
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
    weights += kLoadsInFlight * kLanes;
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

template <typename T>
__device__ void matvec_by_block(const MatvecParams& p) {
  matvec<T, 1, 12>(p);
}

// For aligned rows of whole vectors.
template <typename T>
__device__ void matvec_by_warp(const MatvecParams& p) {
  matvec<T, 8, 4>(p);
}

MOELOOM_FLOAT_KERNELS(matvec_by_block, MatvecParams, kLanes, 6)
MOELOOM_HALF_KERNELS(matvec_by_warp, MatvecParams, 128, 8)

}  // namespace moeloom
