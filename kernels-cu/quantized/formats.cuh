// The decoders of quantised weights, which read global or shared memory.
//
// `decode<N, kAlignment>(row, slice, within)` gives the f32 values of N = 1, 2 or 8 weights from
// 16·slice + within on. `within` is a multiple of N below 16, and the row starts on a multiple of
// kAlignment bytes. With a constant `slice`, the compiler shares each scale among its weights.
#pragma once

#include <cuda_fp8.h>

#include "../common/element.cuh"
#include "../common/weights.cuh"

namespace moeloom {

// N stored bytes, four to a word, so that one instruction cuts a field out of several.
template <int N>
struct Bytes {
  static constexpr int kWords = (N + 3) / 4;
  uint32_t words[kWords];

  template <int kAlignment>
  __device__ __forceinline__ static Bytes load(const char* source) {
    constexpr int kPiece = N < kAlignment ? N : kAlignment;
    Bytes bytes = {};
#pragma unroll
    for (int i = 0; i < N; i += kPiece) {
      if constexpr (kPiece == 8) {
        const uint2 both = *reinterpret_cast<const uint2*>(source + i);
        bytes.words[i / 4] = both.x, bytes.words[i / 4 + 1] = both.y;
      } else {
        using Piece = std::conditional_t<kPiece == 4, uint32_t,
                                         std::conditional_t<kPiece == 2, uint16_t, uint8_t>>;
        bytes.words[i / 4] |= uint32_t{*reinterpret_cast<const Piece*>(source + i)} << i % 4 * 8;
      }
    }
    return bytes;
  }

  // The kBits bits of each byte from bit `first` on.
  template <int kBits>
  __device__ __forceinline__ Bytes field(uint32_t first) const {
    Bytes result;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      result.words[i] = words[i] >> first & ((1 << kBits) - 1) * 0x01010101u;
    return result;
  }

  __device__ __forceinline__ Bytes with_high_nibbles(Bytes high) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) high.words[i] = high.words[i] << 4 | words[i];
    return high;
  }

  // Byte `i` less `zero`. Setting it in the mantissa of 2^23 is quicker than a conversion.
  __device__ __forceinline__ float value(uint32_t i, float zero = 0.0f) const {
    // The low byte is replaced. Varying it keeps this word in a register, so that the selector can
    // be the instruction's one constant.
    const uint32_t power = 0x4b000000 | threadIdx.x % 32;
    const uint32_t bits = __byte_perm(words[N <= 4 ? 0 : i / 4], power, 0x7650 + i % 4);
    return __uint_as_float(bits) - (0x1p23f + zero);
  }

  // Byte `i` as two's complement.
  __device__ __forceinline__ float signed_value(uint32_t i) const {
    return Bytes<4>{words[i / 4] ^ 0x80808080}.value(i % 4, 128.0f);
  }
};

template <int kAlignment>
__device__ __forceinline__ float load_half(const char* source) {
  return unpack_pair<f16>(Bytes<2>::load<kAlignment>(source).words[0]).x;
}

// An e4m3 byte for each weight, times the scale of its 128.
struct Fp8 {
  static constexpr uint32_t kBytesPer256 = 256, kBlockAlignment = 8;

  template <int N, int kAlignment>
  __device__ __forceinline__ static Vector<float, N> decode(QuantizedRow row, uint32_t slice,
                                                            uint32_t within) {
    const auto bytes = Bytes<N>::template load<kAlignment>(row.data + 16 * slice + within);
    const float scale = row.scales[slice / (kScaleBlock / 16)];
    return Vector<float, N>::rounded([&](int i) {
      const __half2 pair =
          __nv_cvt_fp8x2_to_halfraw2(bytes.words[i / 4] >> i % 4 / 2 * 16, __NV_E4M3);
      return __fmul_rn(to_float(i % 2 ? pair.y : pair.x), scale);
    });
  }
};

// Blocks of an f16 scale and 32 signed bytes.
struct Q8_0 {
  static constexpr uint32_t kBytesPer256 = 8 * 34, kBlockAlignment = 2;

  template <int N, int kAlignment>
  __device__ __forceinline__ static Vector<float, N> decode(QuantizedRow row, uint32_t slice,
                                                            uint32_t within) {
    const char* block = row.data + slice / 2 * 34;
    const auto bytes = Bytes<N>::template load<kAlignment>(block + 2 + slice % 2 * 16 + within);
    const float scale = load_half<kAlignment>(block);
    return Vector<float, N>::rounded(
        [&](int i) { return __fmul_rn(scale, bytes.signed_value(i)); });
  }
};

// Blocks of 256: two f16 units, a 6-bit scale and minimum for every 32, any fifth bits, nibbles.
template <int kBits>
struct WithMinimums {
  static constexpr uint32_t kBytesPer256 = 16 + 32 * kBits, kBlockAlignment = 8;

  template <int N, int kAlignment>
  __device__ __forceinline__ static Vector<float, N> decode(QuantizedRow row, uint32_t slice,
                                                            uint32_t within) {
    const char* block = row.data + slice / 16 * kBytesPer256;
    const uint32_t part = slice / 2 % 8, place = slice % 2 * 16 + within;
    const auto head = Bytes<16>::load<kAlignment>(block);
    // The last four parts have their low nibbles in the third word, and the rest above the first
    // four's.
    const auto six_bits = [&](int which) {
      const Bytes<4> own = {head.words[1 + which]}, nibbles = {head.words[3]};
      const auto late = nibbles.field<4>(4 * which).with_high_nibbles(own.field<2>(6));
      return (part < 4 ? own.field<6>(0) : late).value(part % 4);
    };
    const float2 units = unpack_pair<f16>(head.words[0]);
    const float scale = units.x * six_bits(0), minimum = __fmul_rn(units.y, six_bits(1));
    const auto load = [&](uint32_t offset) {
      return Bytes<N>::template load<kAlignment>(block + offset + place);
    };
    auto levels = load(kBytesPer256 - 128 + part / 2 * 32).template field<4>(part % 2 * 4);
    if (kBits == 5) levels = levels.with_high_nibbles(load(16).template field<1>(part));
    // The product is exact, so fusing it changes no bit.
    return Vector<float, N>::rounded([&](int i) { return fmaf(scale, levels.value(i), -minimum); });
  }
};

using Q4_K = WithMinimums<4>;
using Q5_K = WithMinimums<5>;

// Blocks of 256: low nibbles, high pairs of bits, a signed scale for every 16, and an f16 unit.
struct Q6_K {
  static constexpr uint32_t kBytesPer256 = 210, kBlockAlignment = 2;

  template <int N, int kAlignment>
  __device__ __forceinline__ static Vector<float, N> decode(QuantizedRow row, uint32_t slice,
                                                            uint32_t within) {
    const char* block = row.data + slice / 16 * kBytesPer256;
    const uint32_t half = slice / 8 % 2;
    const auto load = [&](uint32_t offset) {
      return Bytes<N>::template load<kAlignment>(block + offset + within);
    };
    const auto low = load(64 * half + slice % 4 * 16).template field<4>(slice / 4 % 2 * 4);
    const auto high = load(128 + 32 * half + slice % 2 * 16).template field<2>(slice / 2 % 4 * 2);
    const auto levels = low.with_high_nibbles(high);
    const float scale = load_half<kAlignment>(block + 208) *
                        Bytes<1>::load<1>(block + 192 + slice % 16).signed_value(0);
    return Vector<float, N>::rounded(
        [&](int i) { return __fmul_rn(scale, levels.value(i, 32.0f)); });
  }
};

// N weights from `first` on. N = 8 needs rows that start on the format's kBlockAlignment.
template <typename Format, int N>
__device__ __forceinline__ Vector<float, N> decode_at(QuantizedRow row, uint32_t first) {
  return Format::template decode<N, N == 1 ? 1 : Format::kBlockAlignment>(row, first / 16,
                                                                          first % 16);
}

}  // namespace moeloom

// Calls define(Format, T, suffix) for each format and 16-bit type. A suffix is like Q4_K_bf16.
#define MOELOOM_FORMATS_AS(define, T, name)                                            \
  define(Fp8, T, FP8_##name) define(Q8_0, T, Q8_0_##name) define(Q4_K, T, Q4_K_##name) \
      define(Q5_K, T, Q5_K_##name) define(Q6_K, T, Q6_K_##name)
#define MOELOOM_HALF_FORMATS(define) \
  MOELOOM_FORMATS_AS(define, f16, f16) MOELOOM_FORMATS_AS(define, bf16, bf16)

// The same with f32 too.
#define MOELOOM_FLOAT_FORMATS(define) \
  MOELOOM_FORMATS_AS(define, float, f32) MOELOOM_HALF_FORMATS(define)
