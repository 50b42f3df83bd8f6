// The experts' activation. Every forward kernel calls this, so they all round alike.
#pragma once

namespace moeloom {

__device__ __forceinline__ float fast_sigmoid(float x) {
  constexpr float kMinusLog2E = -1.4426950408889634f;
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__fmul_rn(x, kMinusLog2E)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(__fadd_rn(1.0f, power)));
  return sigmoid;
}

// An activation and its derivatives by the two pre-activations.
struct Activation {
  float value;
  float by_gate;
  float by_up;
};

__device__ __forceinline__ Activation swiglu(float gate, float up) {
  const float sigmoid = fast_sigmoid(gate);
  const float silu = __fmul_rn(gate, sigmoid);
  return {__fmul_rn(silu, up), up * fmaf(silu, 1.0f - sigmoid, sigmoid), silu};
}

}  // namespace moeloom
