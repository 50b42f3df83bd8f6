// The three floating-point element types, and vectors of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace moeloom {

using f16 = __half;
using bf16 = __nv_bfloat16;

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(f16 value) { return __half2float(value); }
__device__ __forceinline__ float to_float(bf16 value) { return __bfloat162float(value); }

// Rounds to nearest, ties to even.
template <typename T>
__device__ __forceinline__ T from_float(float value) {
  return T(value);
}

// Two values rounded to a 16-bit type, `low` in the lower half of the word.
template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high);

template <>
__device__ __forceinline__ uint32_t pack_pair<f16>(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

template <>
__device__ __forceinline__ uint32_t pack_pair<bf16>(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair);

template <>
__device__ __forceinline__ float2 unpack_pair<f16>(uint32_t pair) {
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

template <>
__device__ __forceinline__ float2 unpack_pair<bf16>(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// How many elements fill a 16-byte access.
template <typename T>
constexpr int kVectorWidth = 16 / sizeof(T);

// N neighbouring elements, moved in the widest accesses. Their address must be a multiple of
// their size, or of 16 if that is less. `Vector<T, N>{}` is zeros.
template <typename T, int N = kVectorWidth<T>>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  static constexpr bool kPaired = sizeof(T) == 2 && N % 2 == 0;
  // Whole words keep the compiler from giving each 16-bit element a register.
  using Word = std::conditional_t<kPaired, uint32_t, T>;
  Word words[kPaired ? N / 2 : N];

  __device__ __forceinline__ static Vector load(const T* source) {
    return *reinterpret_cast<const Vector*>(source);
  }

  __device__ __forceinline__ void store(T* target) const {
    *reinterpret_cast<Vector*>(target) = *this;
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = unpack_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return to_float(words[i]);
    }
  }

  // The vector of `value_at(0)` to `value_at(N - 1)`, rounded.
  template <typename ValueAt>
  __device__ __forceinline__ static Vector rounded(ValueAt value_at) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < (kPaired ? N / 2 : N); ++i) {
      if constexpr (kPaired) {
        vector.words[i] = pack_pair<T>(value_at(2 * i), value_at(2 * i + 1));
      } else {
        vector.words[i] = from_float<T>(value_at(i));
      }
    }
    return vector;
  }
};

}  // namespace moeloom
