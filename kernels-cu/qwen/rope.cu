// Rotary position embedding, in place. A thread works out a vector of angles, and turns the same
// channels of several heads by them.

#include "../common/launch.cuh"
#include "../common/operands.cuh"

namespace moeloom {

constexpr int kHeadsPerThread = 2;

struct RopeParams {
  Heads values;
  const uint32_t* positions;
  // Each pair of channels turns this many times as fast as the one before.
  double ratio;
  uint32_t tokens;
  uint32_t heads;
  uint32_t pairs;
  uint32_t aligned;
};

// Whole turns are dropped in f64: at position 262144 an f32 angle would be off by 0.01.
__device__ __forceinline__ float2 cosine_and_sine(double turns) {
  const float angle = static_cast<float>(turns - rint(turns)) * 6.283185307179586f;
  return {__cosf(angle), __sinf(angle)};
}

// `start` times base^exponent.
__device__ __forceinline__ double times_power(double start, double base, uint32_t exponent) {
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2) start *= base;
  }
  return start;
}

template <typename T, int N>
__device__ __forceinline__ void turn(const RopeParams& p) {
  using Values = Vector<T, N>;
  // Angles go by groups of 8 at any N, so that a view has the bits of its copy.
  constexpr int kGroup = 8;
  const uint32_t row_vectors = p.pairs / N, bundles = (p.heads - 1) / kHeadsPerThread + 1;
  const uint64_t bundle = grid_thread_index() / row_vectors, token = bundle / bundles;
  const uint32_t pair = (grid_thread_index() - bundle * row_vectors) * N;
  const uint32_t first_head = (bundle - token * bundles) * kHeadsPerThread;
  double rate = times_power(0.15915494309189535, p.ratio, pair / kGroup * kGroup);
  for (uint32_t i = 0; i < pair % kGroup; ++i) rate *= p.ratio;
  wait_for_inputs();
  if (token >= p.tokens) return;

  const double position = p.positions[token];
  Values low[kHeadsPerThread], high[kHeadsPerThread];
#pragma unroll
  for (int k = 0; k < kHeadsPerThread; ++k) {
    const T* row = p.values.at<T>(token, first_head + k) + pair;
    if (k < p.heads - first_head) low[k] = Values::load(row), high[k] = Values::load(row + p.pairs);
  }
  float2 by[N];
#pragma unroll
  for (int i = 0; i < N; ++i, rate *= p.ratio) by[i] = cosine_and_sine(__dmul_rn(position, rate));
#pragma unroll
  for (int k = 0; k < kHeadsPerThread; ++k) {
    if (k >= p.heads - first_head) break;
    T* row = p.values.at<T>(token, first_head + k) + pair;
    Values::rounded([&](int i) {
      return fmaf(low[k][i], by[i].x, -high[k][i] * by[i].y);
    }).store(row);
    Values::rounded([&](int i) {
      return fmaf(high[k][i], by[i].x, low[k][i] * by[i].y);
    }).store(row + p.pairs);
  }
}

template <typename T>
__device__ void rope(const RopeParams& p) {
  p.aligned ? turn<T, kVectorWidth<T>>(p) : turn<T, 1>(p);
}

MOELOOM_FLOAT_KERNELS(rope, RopeParams, 256)

}  // namespace moeloom
