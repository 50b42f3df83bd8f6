// The activations that are chosen at run time.
#pragma once

#include <cstdint>

#include "../gemm/activation.cuh"

namespace moeloom {

struct Function {
  enum Kind : uint32_t { kSwiGlu, kClampedSwiGlu, kGeGlu, kGeGluTanh, kReluSquared };
  Kind kind;
  float alpha;
  float limit;

  __device__ __forceinline__ bool is_gated() const { return kind != kReluSquared; }

  __device__ __forceinline__ Activation operator()(float gate, float up) const {
    switch (kind) {
      case kSwiGlu:
        return swiglu(gate, up);
      case kClampedSwiGlu: {
        // Comparisons, unlike fminf, let NaN through.
        const bool gate_is_cut = gate > limit, up_is_cut = fabsf(up) > limit;
        gate = gate_is_cut ? limit : gate;
        up = up_is_cut ? copysignf(limit, up) : up;
        const Activation inside = gated_by_sigmoid(gate, up + 1.0f, alpha * gate, alpha);
        return {inside.value, gate_is_cut ? 0.0f : inside.by_gate, up_is_cut ? 0.0f : inside.by_up};
      }
      case kGeGlu: {
        constexpr float kRootHalf = 0.70710678f, kPeakDensity = 0.39894228f;
        const float integral = fmaf(0.5f, erff(gate * kRootHalf), 0.5f), gelu = gate * integral;
        const float density = kPeakDensity * __expf(-0.5f * gate * gate);
        return {gelu * up, up * fmaf(gate, density, integral), gelu};
      }
      case kGeGluTanh: {
        // (1 + tanh x) / 2 is sigmoid(2x), so this is twice √(2/π).
        constexpr float kScale = 1.5957691f;
        const float bend = 0.044715f * __fmul_rn(gate, gate);
        return gated_by_sigmoid(gate, up, kScale * gate * __fadd_rn(1.0f, bend),
                                kScale * fmaf(3.0f, bend, 1.0f));
      }
      default: {
        const float relu = up < 0.0f ? 0.0f : up;
        return {relu * relu, 0.0f, 2.0f * relu};
      }
    }
  }

 private:
  // gate · sigmoid(inner) · up, where `inner` grows with `gate` at the rate `slope`.
  __device__ __forceinline__ static Activation gated_by_sigmoid(float gate, float up, float inner,
                                                                float slope) {
    const float sigmoid = fast_sigmoid(inner), opened = gate * sigmoid;
    return {opened * up, up * fmaf(opened * (1.0f - sigmoid), slope, sigmoid), opened};
  }
};

}  // namespace moeloom
