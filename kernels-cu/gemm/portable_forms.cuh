// How the portable GEMM loads each step of its two forms of product, at any alignment.
#pragma once

#include "epilogue.cuh"
#include "portable_math.cuh"

namespace moeloom {

// A stack of matrices with dense lines. Pitches are in bytes.
struct Matrices {
  const char* data;
  uint64_t pitch;
  uint64_t group_pitch;
};

struct PortableParams {
  Tiling tiling;
  Output output;
  Matrices rows;               // a projection's input, or a gradient's left operand
  Matrices features[2];        // its weights (two for SwiGLU or a split sum), or the right operand
  const uint32_t* row_tokens;  // null unless an operand is gathered
  uint32_t gathers_right;
  uint32_t depths[2];  // a projection's length of sum in each of `features`
  uint32_t alignment;  // in bytes, of every operand's chunks: 16, 8, 4 or 2
};

// Fills the chunk at `target` with `valid` bytes from `source`, then zeros.
template <bool kAligned>
__device__ __forceinline__ void copy_chunk(uint32_t target, const char* source, uint32_t valid,
                                           uint32_t alignment) {
  if constexpr (kAligned) {
    copy_async(target, source, valid);
  } else if (alignment >= 4) {
#pragma unroll 1
    for (uint32_t done = 0; done < 16; done += alignment) {
      const uint32_t bytes = min(valid - min(valid, done), alignment);
      const char* from = source + (bytes ? done : 0);
      alignment == 8 ? copy_async<8>(target + done, from, bytes)
                     : copy_async<4>(target + done, from, bytes);
    }
  } else {
    const auto half = [=](uint32_t i) -> uint32_t {
      return 2 * i < valid ? reinterpret_cast<const uint16_t*>(source)[i] : 0;
    };
    const auto word = [=](uint32_t i) { return half(2 * i) | half(2 * i + 1) << 16; };
    store_shared_chunk(target, {word(0), word(1), word(2), word(3)});
  }
}

// A thread's share of an operand's tile: one chunk in each of kPasses lines.
template <typename T, Major kMajor>
struct ChunkColumn {
  static constexpr int kPasses = kOperandBytes / 16 / kPortableThreads;
  static constexpr uint32_t kPitch = kLineBytes<T, kMajor>, kChunks = kPitch / 16;

  __device__ __forceinline__ static uint32_t element() {
    return threadIdx.x % kChunks * kVectorWidth<T>;
  }

  __device__ __forceinline__ static uint32_t line(int pass) {
    return threadIdx.x / kChunks + pass * (kPortableThreads / kChunks);
  }

  __device__ __forceinline__ static uint32_t offset(int pass) {
    return swizzled(line(pass), threadIdx.x % kChunks, kPitch);
  }

  // The bytes of the chunk at `element` that lie within the `left` elements that remain.
  __device__ __forceinline__ static uint32_t valid(uint32_t element, uint32_t left) {
    return element < left ? min(left - element, kVectorWidth<T>) * uint32_t{sizeof(T)} : 0;
  }
};

template <typename T>
constexpr uint32_t kStepDepth = 128 / sizeof(T);

template <typename T, Major kWeights>
class PortableProjection {
 public:
  static constexpr Major kRows = Major::kDepth, kFeatures = kWeights;
  static constexpr bool kIsGradient = false;

  __device__ __forceinline__ PortableProjection(const PortableParams& p, const Tile& tile)
      : p_(p), tile_(tile) {
#pragma unroll
    for (int pass = 0; pass < Input::kPasses; ++pass) {
      const uint32_t row = tile.row + min(Input::line(pass), tile.rows - 1);
      rows_[pass] = p.row_tokens ? p.row_tokens[row] : row;
    }
  }

  __device__ __forceinline__ uint32_t steps() const { return steps_of(0) + steps_of(1); }

  template <bool kAligned>
  __device__ __forceinline__ void load(uint32_t step, uint32_t stage) {
    const bool continued = step >= steps_of(0);
    const uint32_t depth = (continued ? step - steps_of(0) : step) * kStepDepth<T>;
    const uint32_t left = p_.depths[continued] - depth;
    const uint32_t valid = Input::valid(Input::element(), left);
    const uint64_t column = valid ? uint64_t{depth + Input::element()} * sizeof(T) : 0;
    const char* input =
        p_.rows.data + column + (continued ? uint64_t{p_.depths[0]} * sizeof(T) : 0);
#pragma unroll
    for (int pass = 0; pass < Input::kPasses; ++pass) {
      if (16 * pass >= tile_.rows) break;
      copy_chunk<kAligned>(stage + Input::offset(pass), input + rows_[pass] * p_.rows.pitch, valid,
                           p_.alignment);
    }
    const uint32_t features = p_.tiling.features - tile_.feature;
#pragma unroll
    for (int pass = 0; pass < Weights::kPasses; ++pass) {
      const uint32_t place = kWeights == Major::kDepth ? Weights::line(pass) : Weights::element();
      const bool is_up =
          p_.output.kind == Epilogue::kSwiGlu &&
          (kWeights == Major::kDepth ? 2 * pass >= Weights::kPasses : 2 * place >= kPortableSide);
      const uint32_t feature = is_up ? place - kPortableSide / 2 : place;
      const Matrices& weights = p_.features[continued || is_up];
      const char* source = weights.data + tile_.group * weights.group_pitch;
      uint32_t bytes = valid;
      if constexpr (kWeights == Major::kDepth) {
        source += column + (tile_.feature + min(feature, features - 1)) * weights.pitch;
      } else {
        bytes = Weights::line(pass) < left ? Weights::valid(feature, features) : 0;
        if (bytes)
          source += (depth + Weights::line(pass)) * weights.pitch +
                    uint64_t{tile_.feature + feature} * sizeof(T);
      }
      copy_chunk<kAligned>(stage + kOperandBytes + Weights::offset(pass), source, bytes,
                           p_.alignment);
    }
  }

 private:
  using Input = ChunkColumn<T, kRows>;
  using Weights = ChunkColumn<T, kWeights>;

  __device__ __forceinline__ uint32_t steps_of(int part) const {
    return divide_up(p_.depths[part], kStepDepth<T>);
  }

  const PortableParams& p_;
  const Tile& tile_;
  uint32_t rows_[Input::kPasses];
};

template <typename T>
class PortableGradient {
 public:
  static constexpr Major kRows = Major::kExtent, kFeatures = Major::kExtent;
  static constexpr bool kIsGradient = true;

  __device__ __forceinline__ PortableGradient(const PortableParams& p, const Tile& tile)
      : p_(p), tile_(tile) {
    look_up(0);
  }

  __device__ __forceinline__ uint32_t steps() const {
    return divide_up(tile_.group_rows, kStepDepth<T>);
  }

  // Steps must be loaded in order, since each looks up the next one's tokens.
  template <bool kAligned>
  __device__ __forceinline__ void load(uint32_t step, uint32_t stage) {
    const bool gathers = p_.row_tokens != nullptr;
    load_side<kAligned>(p_.rows, tile_.row, tile_.rows, gathers && !p_.gathers_right, step, stage);
    load_side<kAligned>(p_.features[0], tile_.feature, p_.tiling.features - tile_.feature,
                        gathers && p_.gathers_right, step, stage + kOperandBytes);
    look_up(step + 1);
  }

 private:
  using Column = ChunkColumn<T, Major::kExtent>;

  __device__ __forceinline__ uint64_t summed(uint32_t step, int pass) const {
    return uint64_t{step} * kStepDepth<T> + Column::line(pass);
  }

  __device__ __forceinline__ void look_up(uint32_t step) {
#pragma unroll
    for (int pass = 0; pass < Column::kPasses; ++pass) {
      const bool exists = p_.row_tokens && summed(step, pass) < tile_.group_rows;
      tokens_[pass] = exists ? p_.row_tokens[tile_.group_first + summed(step, pass)] : 0;
    }
  }

  template <bool kAligned>
  __device__ __forceinline__ void load_side(const Matrices& side, uint32_t first, uint32_t left,
                                            bool gathered, uint32_t step, uint32_t target) const {
    const uint32_t valid = Column::valid(Column::element(), left);
    const char* column = side.data + (valid ? uint64_t{first + Column::element()} * sizeof(T) : 0);
#pragma unroll
    for (int pass = 0; pass < Column::kPasses; ++pass) {
      const bool exists = summed(step, pass) < tile_.group_rows;
      const uint32_t row = gathered || !exists ? tokens_[pass] * gathered
                                               : tile_.group_first + uint32_t(summed(step, pass));
      copy_chunk<kAligned>(target + Column::offset(pass), column + row * side.pitch,
                           exists ? valid : 0, p_.alignment);
    }
  }

  const PortableParams& p_;
  const Tile& tile_;
  uint32_t tokens_[Column::kPasses];
};

}  // namespace moeloom
