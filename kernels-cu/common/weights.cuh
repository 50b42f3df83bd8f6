// Stacks of weight matrices with dense rows, plain or quantised.
#pragma once

#include <cstdint>

namespace moeloom {

// The format of weights that are stored in the kernel's own type.
struct Plain {};

struct Weights {
  const char* data;
  uint64_t pitch;  // bytes
  uint64_t expert_pitch;

  __device__ __forceinline__ const char* row(uint32_t expert, uint32_t index) const {
    return data + expert * expert_pitch + index * pitch;
  }
};

// The side of the square of FP8 weights that shares a scale.
constexpr uint32_t kScaleBlock = 128;

// The scales of FP8 weights. Other formats ignore them.
struct Scales {
  Weights blocks;

  __device__ __forceinline__ const float* row(uint32_t expert, uint32_t index) const {
    return reinterpret_cast<const float*>(blocks.row(expert, index / kScaleBlock));
  }
};

struct QuantizedRow {
  const char* data;
  const float* scales;
};

}  // namespace moeloom
