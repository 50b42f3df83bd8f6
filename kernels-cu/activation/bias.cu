// Adding the experts' biases to packed rows, and summing those rows for the biases' gradient.

#include "../common/heads.cuh"
#include "../common/vector_kernels.cuh"
#include "../common/warp.cuh"
#include "../packing/no_row.cuh"

namespace moeloom {

struct AddParams {
  Heads rows;
  const void* bias;
  const uint32_t* row_experts;
  uint32_t height;
  uint32_t width;
};

// A thread for each vector.
template <typename T, int N>
__device__ __forceinline__ void add_bias(const AddParams& p) {
  const uint64_t row = grid_thread_index() / (p.width / N);
  const uint32_t column = (grid_thread_index() - row * (p.width / N)) * N;
  wait_for_inputs();
  if (row >= p.height || p.row_experts[row] == kNoRow) return;
  T* place = p.rows.at<T>(row, 0) + column;
  const T* biases = static_cast<const T*>(p.bias) + uint64_t{p.row_experts[row]} * p.width;
  const auto values = Vector<T, N>::load(place), bias = Vector<T, N>::load(biases + column);
  Vector<T, N>::rounded([&](int i) { return values[i] + bias[i]; }).store(place);
}

struct GradientParams {
  Heads rows;
  Heads output;
  const uint32_t* offsets;
  const uint32_t* row_slots;
  const uint32_t* row_tokens;  // null unless the rows are by token
  const float* weights;        // may be null
  uint32_t width;
  uint32_t accumulate;
};

constexpr int kWarps = 16;

// A block sums 32 vectors of one expert's rows, which its warps take in turn.
template <typename T, int N>
__device__ __forceinline__ void bias_gradient(const GradientParams& p) {
  __shared__ float warp_sums[kWarps][32 * N];
  const uint32_t expert = blockIdx.y, warp = threadIdx.x / 32;
  const uint64_t first = uint64_t{blockIdx.x} * 32 * N, column = first + lane_index() * N;
  wait_for_inputs();
  float sums[N] = {};
  const uint64_t end = column < p.width ? p.offsets[expert + 1] : 0;
#pragma unroll 4
  for (uint64_t row = uint64_t{p.offsets[expert]} + warp; row < end; row += kWarps) {
    const float weight = p.weights ? p.weights[p.row_slots[row]] : 1.0f;
    const auto values =
        Vector<T, N>::load(p.rows.at<T>(p.row_tokens ? p.row_tokens[row] : row, 0) + column);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) warp_sums[warp][lane_index() * N + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= 32 * N || first + threadIdx.x >= p.width) return;
  float total = 0.0f;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) total += warp_sums[other][threadIdx.x];
  if (p.accumulate) {
    p.output.at<float>(expert, 0)[first + threadIdx.x] += total;
  } else {
    p.output.at<T>(expert, 0)[first + threadIdx.x] = from_float<T>(total);
  }
}

MOELOOM_VECTOR_KERNELS(add_bias, AddParams, 128)
MOELOOM_VECTOR_KERNELS(bias_gradient, GradientParams, 32 * kWarps)

}  // namespace moeloom
