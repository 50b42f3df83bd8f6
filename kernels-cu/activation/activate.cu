// Activations and their gradients, between plain products. Packed matrices are contiguous.

#include "../common/vector_kernels.cuh"
#include "../common/warp.cuh"
#include "../packing/no_row.cuh"
#include "functions.cuh"

namespace moeloom {

constexpr int kThreads = 128;

struct Units {
  void* pre_activations;
  void* activations;
  const uint32_t* row_experts;
  Function function;
  uint32_t interleaved;
  uint32_t width;
  uint32_t rows;

  __device__ __forceinline__ uint64_t pre_width() const {
    return function.is_gated() ? 2 * uint64_t{width} : width;
  }
};

// The gate and up values of N neighbouring units, or their biases or gradients.
template <typename T, int N>
struct Pairs {
  float gates[N], ups[N];

  // Those from `unit` on, in `row` of a matrix that is laid out as the pre-activations.
  __device__ __forceinline__ static Pairs load(const Units& units, const void* matrix, uint64_t row,
                                               uint32_t unit) {
    const T* first = static_cast<const T*>(matrix) + start(units, row, unit);
    const Vector<T, N> stored[2] = {Vector<T, N>::load(first),
                                    Vector<T, N>::load(first + gap(units))};
    const auto at = [&](int i) { return stored[i / N][i % N]; };
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pairs.gates[i] = units.interleaved ? at(2 * i) : at(i);
      pairs.ups[i] = units.interleaved ? at(2 * i + 1) : at(N + i);
    }
    return pairs;
  }

  __device__ __forceinline__ void store(const Units& units, void* matrix, uint64_t row,
                                        uint32_t unit) const {
    T* first = static_cast<T*>(matrix) + start(units, row, unit);
    const auto at = [&](int i) {
      const float mixed = i % 2 ? ups[i / 2] : gates[i / 2],
                  apart = i < N ? gates[i % N] : ups[i % N];
      return units.interleaved ? mixed : apart;
    };
    if (units.function.is_gated()) Vector<T, N>::rounded(at).store(first);
    Vector<T, N>::rounded([&](int i) { return at(N + i); }).store(first + gap(units));
  }

 private:
  __device__ __forceinline__ static uint64_t start(const Units& units, uint64_t row,
                                                   uint64_t unit) {
    return row * units.pre_width() + (units.interleaved ? 2 * unit : unit);
  }

  // From the first vector to the second. With no gate, they are the same one.
  __device__ __forceinline__ static uint32_t gap(const Units& units) {
    return units.interleaved ? N : units.function.is_gated() ? units.width : 0;
  }
};

struct ForwardParams {
  Units units;
  const void* bias;  // may be null
};

// A thread for each vector of activations.
template <typename T, int N>
__device__ __forceinline__ void activate(const ForwardParams& p) {
  const Units& units = p.units;
  const uint64_t row = grid_thread_index() / (units.width / N);
  const uint32_t unit = (grid_thread_index() - row * (units.width / N)) * N;
  wait_for_inputs();
  if (row >= units.rows || units.row_experts[row] == kNoRow) return;
  auto pairs = Pairs<T, N>::load(units, units.pre_activations, row, unit);
  if (p.bias) {
    const auto bias = Pairs<T, N>::load(units, p.bias, units.row_experts[row], unit);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      pairs.gates[i] = to_float(from_float<T>(pairs.gates[i] + bias.gates[i]));
      pairs.ups[i] = to_float(from_float<T>(pairs.ups[i] + bias.ups[i]));
    }
    pairs.store(units, units.pre_activations, row, unit);
  }
  const auto value = [&](int i) { return units.function(pairs.gates[i], pairs.ups[i]).value; };
  Vector<T, N>::rounded(value).store(static_cast<T*>(units.activations) + row * units.width + unit);
}

struct BackwardParams {
  Units units;  // whose activations hold G, and get w·A
  const uint32_t* slot_rows;
  const float* weights;
  const void* grad;  // of the output, by token
  uint64_t grad_stride;
  const void* output_bias;
  void* grad_pre_activations;
  float* grad_weights;
  uint32_t hidden;  // 0 without an output bias
  uint32_t top_k;
};

// A block for each slot.
template <typename T, int N>
__device__ __forceinline__ void activate_backward(const BackwardParams& p) {
  __shared__ float warp_dots[kThreads / 32];
  const Units& units = p.units;
  const uint32_t slot = blockIdx.x;
  wait_for_inputs();
  const uint64_t row = p.slot_rows[slot];
  if (row == kNoRow) {
    if (threadIdx.x == 0) p.grad_weights[slot] = 0.0f;
    return;
  }
  const float weight = p.weights[slot];
  float dot = 0.0f;
  for (uint64_t unit = threadIdx.x * N; unit < units.width; unit += kThreads * N) {
    T* place = static_cast<T*>(units.activations) + row * units.width + unit;
    const auto grad = Vector<T, N>::load(place);
    auto pairs = Pairs<T, N>::load(units, units.pre_activations, row, unit);
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Activation activation = units.function(pairs.gates[i], pairs.ups[i]);
      dot = fmaf(grad[i], values[i] = activation.value, dot);
      pairs.gates[i] = weight * grad[i] * activation.by_gate;
      pairs.ups[i] = weight * grad[i] * activation.by_up;
    }
    pairs.store(units, p.grad_pre_activations, row, unit);
    Vector<T, N>::rounded([&](int i) { return weight * values[i]; }).store(place);
  }
  const T* grads = static_cast<const T*>(p.grad) + slot / p.top_k * p.grad_stride;
  const T* biases =
      static_cast<const T*>(p.output_bias) + uint64_t{units.row_experts[row]} * p.hidden;
  for (uint64_t column = threadIdx.x * N; column < p.hidden; column += kThreads * N) {
    const auto grad = Vector<T, N>::load(grads + column),
               bias = Vector<T, N>::load(biases + column);
#pragma unroll
    for (int i = 0; i < N; ++i) dot = fmaf(grad[i], bias[i], dot);
  }
  dot = warp_sum(dot);
  if (lane_index() == 0) warp_dots[threadIdx.x / 32] = dot;
  __syncthreads();
  dot = warp_sum<kThreads / 32>(warp_dots[threadIdx.x % (kThreads / 32)]);
  if (threadIdx.x == 0) p.grad_weights[slot] = dot;
}

MOELOOM_VECTOR_KERNELS(activate, ForwardParams, kThreads)
MOELOOM_VECTOR_KERNELS(activate_backward, BackwardParams, kThreads)

}  // namespace moeloom
