// The arithmetic between a decoder's products: scaled sums, and SwiGLU.

#include "../common/launch.cuh"
#include "../common/operands.cuh"
#include "../gemm/activation.cuh"

namespace moeloom {

// Rows [tokens, width]. The output may be an input.
struct ElementwiseParams {
  Heads first;
  // May be null in a scaled sum.
  Heads second;
  // Null, or a logit for each token, by whose sigmoid SwiGLU is multiplied.
  Heads logits;
  Heads output;
  uint64_t vectors;
  uint32_t row_vectors;
  // Whether the inputs are f32, and not of the output's type.
  uint32_t reads_f32;
  float scale;
  uint32_t is_swiglu;
};

template <typename T, int N>
__device__ __forceinline__ void combine(const ElementwiseParams& p) {
  const uint64_t token = grid_thread_index() / p.row_vectors;
  const uint32_t column = (grid_thread_index() - token * p.row_vectors) * N;
  wait_for_inputs();
  if (grid_thread_index() >= p.vectors) return;
  const auto load = [&](const Heads& rows) {
    return Parameters{rows.values, p.reads_f32}.load<T, N>(token * rows.token_stride + column);
  };
  const Vector<float, N> first = load(p.first);
  // Adding -0 changes nothing, not even a zero's sign.
  const auto second =
      p.second.values ? load(p.second) : Vector<float, N>::rounded([](int) { return -0.0f; });
  float scale = p.scale;
  if (p.logits.values) {
    scale = fast_sigmoid(
        Parameters{p.logits.values, p.reads_f32}.load<T, 1>(token * p.logits.token_stride)[0]);
  }
  const auto value = [&](int i) {
    return p.is_swiglu ? swiglu(first[i], second[i]).value * scale
                       : fmaf(first[i], scale, second[i]);
  };
  Vector<T, N>::rounded(value).store(p.output.at<T>(token, 0) + column);
}

template <typename T>
__device__ void elementwise_aligned(const ElementwiseParams& p) {
  combine<T, 8>(p);
}

template <typename T>
__device__ void elementwise_unaligned(const ElementwiseParams& p) {
  combine<T, 1>(p);
}

MOELOOM_FLOAT_KERNELS(elementwise_aligned, ElementwiseParams, 256)
MOELOOM_FLOAT_KERNELS(elementwise_unaligned, ElementwiseParams, 256)

}  // namespace moeloom
