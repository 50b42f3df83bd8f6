// The arguments of the gated delta rule.
#pragma once

#include <cmath>

#include "../common/element.cuh"
#include "../common/heads.cuh"
#include "../common/launch.cuh"
#include "../common/sequences.cuh"

namespace moeloom {

struct DeltaParams {
  Heads q, k, v, output;
  const float* log_decay;  // [tokens, value_heads]
  const float* beta;
  float* states;  // [sequences, value_heads, value_width, key_width]
  void* records;  // for the chunked kernels
  Sequences sequences;
  uint32_t key_heads;
  uint32_t value_heads;
  uint32_t key_width;
  uint32_t value_width;
  uint32_t tiled_heads;  // whether value head h reads key head h mod key_heads
  uint32_t stages;       // of the chunked scan: 2 or 3
  float query_scale;     // 1 / sqrt(key_width)

  __device__ __forceinline__ uint32_t key_head(uint32_t value_head) const {
    return tiled_heads ? value_head % key_heads : value_head / (value_heads / key_heads);
  }

  __device__ __forceinline__ float* state_row(uint32_t sequence, uint32_t head,
                                              uint32_t row) const {
    return states + ((uint64_t{sequence} * value_heads + head) * value_width + row) * key_width;
  }

  // The stated result for bad cu_seqlens. The whole grid calls it.
  template <typename T>
  __device__ __forceinline__ void spoil_output() const {
    const uint64_t rows = uint64_t{sequences.tokens} * value_heads;
    for (uint64_t row = blockIdx.x; row < rows; row += gridDim.x) {
      T* values = output.at<T>(row / value_heads, row % value_heads);
      for (uint64_t i = threadIdx.x; i < value_width; i += blockDim.x)
        values[i] = from_float<T>(NAN);
    }
  }
};

// What scales a vector with this sum of squares to unit length.
__device__ __forceinline__ float inverse_norm(float squares) { return rsqrtf(squares + 1e-6f); }

// The rows of one state that a block owns. Blocks that read the same keys are neighbours.
struct StateSlice {
  uint32_t sequence, head, first_row;

  __device__ __forceinline__ StateSlice(const DeltaParams& p, uint32_t rows,
                                        uint32_t block = blockIdx.x) {
    const uint32_t slices = (p.value_width - 1) / rows + 1;
    first_row = block % slices * rows;
    head = block / slices % p.value_heads;
    sequence = block / slices / p.value_heads;
  }
};

}  // namespace moeloom
