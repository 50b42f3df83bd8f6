// What both kinds of RMS norm are given.
#pragma once

#include "../common/operands.cuh"

namespace moeloom {

struct NormParams {
  // May be the output itself.
  Heads input;
  // Null, or the residual that the input is added to, or the gate.
  Heads extra;
  Heads output;
  Parameters weight;
  uint64_t rows;
  uint32_t heads;
  uint32_t width;
  float eps;
  // How many threads share a row.
  uint32_t row_threads;
};

// One row of each tensor.
template <typename T>
struct NormRow {
  const T* input;
  T* extra;
  T* output;

  __device__ __forceinline__ NormRow(const NormParams& p, uint64_t row) {
    const uint64_t token = p.heads == 1 ? row : row / p.heads;
    const uint32_t head = row - token * p.heads;
    input = p.input.at<T>(token, head);
    extra = p.extra.at<T>(token, head);
    output = p.output.at<T>(token, head);
  }
};

__device__ __forceinline__ float norm_scale(const NormParams& p, float squares) {
  return rsqrtf(squares / static_cast<float>(p.width) + p.eps);
}

}  // namespace moeloom
