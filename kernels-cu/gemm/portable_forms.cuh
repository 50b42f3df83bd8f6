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
  uint32_t depths[2];     // a projection's length of sum in each of `features`
  uint32_t alignment;     // in bytes, of every operand's chunks: 16, 8, 4 or 2
  uint32_t whole_chunks;  // whether they are aligned, and no line ends inside one
};

// Fills the chunk at `target` with `valid` bytes from `source`, then zeros, at any alignment.
__device__ __forceinline__ void copy_partly(uint32_t target, const char* source, uint32_t valid,
                                            uint32_t alignment) {
  // cp.async can take part of a chunk, but counts as reading all of it.
  if (valid == 0 || (valid == 16 && alignment == 16)) {
    copy_chunk_async(target, source - reinterpret_cast<uint64_t>(source) % 16, valid);
  } else if (valid == 16 && alignment >= 4) {
#pragma unroll 1
    for (uint32_t done = 0; done < 16; done += alignment) {
      alignment == 8 ? copy_async<8>(target + done, source + done, 8)
                     : copy_async<4>(target + done, source + done, 4);
    }
  } else {
    const auto half = [=](uint32_t i) -> uint32_t {
      return 2 * i < valid ? reinterpret_cast<const uint16_t*>(source)[i] : 0;
    };
    const auto word = [=](uint32_t i) { return half(2 * i) | half(2 * i + 1) << 16; };
    store_shared_chunk(target, {word(0), word(1), word(2), word(3)});
  }
}

// A thread's share of an operand in one step: the same chunk of kCopyPasses lines.
template <typename T, Major kMajor>
struct Chunks {
  static constexpr uint32_t kPitch = kLineBytes<T, kMajor>, kPerLine = kPitch / 16;

  // The two halves of the passes may come from different matrices.
  const char* columns[2];
  uint64_t pitches[2];
  uint32_t indices[kCopyPasses];  // each pass's line in its matrix
  uint32_t lines[2];              // of the tile; those from here on are zeros
  uint32_t valid;                 // bytes of the chunk

  __device__ __forceinline__ static uint32_t element() {
    return threadIdx.x % kPerLine * kVectorWidth<T>;
  }

  __device__ __forceinline__ static uint32_t line(int pass) {
    return threadIdx.x / kPerLine + pass * (kPortableThreads / kPerLine);
  }

  // Takes the chunk `offset` elements after `first` in lines of `width`, for `count` lines.
  __device__ __forceinline__ void aim(const char* matrix, uint64_t pitch, uint64_t first,
                                      uint32_t offset, uint32_t width, uint32_t count) {
    columns[0] = columns[1] = matrix + (first + offset) * sizeof(T);
    pitches[0] = pitches[1] = pitch;
    lines[0] = lines[1] = count;
    valid = offset < width ? min(width - offset, kVectorWidth<T>) * uint32_t{sizeof(T)} : 0;
  }

  __device__ __forceinline__ void advance(uint64_t bytes) {
    columns[0] += bytes, columns[1] += bytes;
  }

  // kWhole: every chunk is aligned, and either all valid or not at all.
  template <bool kWhole>
  __device__ __forceinline__ void copy(int pass, uint32_t operand, uint32_t alignment) const {
    const int half = 2 * pass / kCopyPasses;
    const uint32_t target = operand + swizzled(line(pass), threadIdx.x % kPerLine, kPitch);
    const char* source = columns[half] + indices[pass] * pitches[half];
    if constexpr (kWhole) {
      copy_chunk_async(target, source, valid && line(pass) < lines[half]);
    } else {
      copy_partly(target, source, line(pass) < lines[half] ? valid : 0, alignment);
    }
  }
};

template <typename T>
constexpr uint32_t kStepDepth = 128 / sizeof(T);

// Each form's `seek(step)` aims `rows` and `features` at that step, or at nothing past the last.
// Steps come in order.
template <typename T, Major kWeights>
class PortableProjection {
 public:
  static constexpr Major kRows = Major::kDepth, kFeatures = kWeights;
  static constexpr bool kIsGradient = false;
  Chunks<T, kRows> rows;
  Chunks<T, kFeatures> features;

  __device__ __forceinline__ PortableProjection(const PortableParams& p, const Tile& tile)
      : p_(p), tile_(tile) {
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      const uint32_t row = tile.row + min(rows.line(pass), tile.rows - 1);
      rows.indices[pass] = p.row_tokens ? p.row_tokens[row] : row;
      features.indices[pass] = features.line(pass);
    }
  }

  __device__ __forceinline__ uint32_t steps() const { return steps_of(0) + steps_of(1); }

  __device__ __forceinline__ void seek(uint32_t step) {
    if (left_ >= 2 * kStepDepth<T>) {
      // This step and the last are both whole, so only the addresses differ.
      left_ -= kStepDepth<T>;
      rows.advance(128);
      features.advance(kWeights == Major::kDepth ? 128 : kStepDepth<T> * features.pitches[0]);
      return;
    }
    constexpr uint32_t kHalf = kPortableSide / 2;
    const bool continued = step >= steps_of(0), splits = p_.output.kind == Epilogue::kSwiGlu;
    const uint32_t depth = (continued ? step - steps_of(0) : step) * kStepDepth<T>;
    const uint32_t left = left_ = step < steps() ? p_.depths[continued] - depth : 0;
    const uint32_t width = min(p_.tiling.features - tile_.feature, kPortableSide);
    rows.aim(p_.rows.data, p_.rows.pitch, depth + (continued ? p_.depths[0] : 0), rows.element(),
             left, tile_.rows);
    const bool is_up = kWeights == Major::kExtent && splits && features.element() >= kHalf;
    const Matrices& weights = p_.features[continued || is_up];
    const char* matrix = weights.data + tile_.group * weights.group_pitch;
    if constexpr (kWeights == Major::kExtent) {
      features.aim(matrix + depth * weights.pitch, weights.pitch, tile_.feature,
                   features.element() - is_up * kHalf, width, left);
    } else {
      features.aim(matrix + tile_.feature * weights.pitch, weights.pitch, depth, features.element(),
                   left, width);
      if (splits) {
        const Matrices& up = p_.features[1];
        features.columns[1] = up.data + tile_.group * up.group_pitch +
                              (int64_t{tile_.feature} - kHalf) * up.pitch +
                              uint64_t{depth + features.element()} * sizeof(T);
        features.pitches[1] = up.pitch;
        features.lines[1] = width + kHalf;
      }
    }
  }

 private:
  __device__ __forceinline__ uint32_t steps_of(int part) const {
    return divide_up(p_.depths[part], kStepDepth<T>);
  }

  const PortableParams& p_;
  const Tile& tile_;
  uint32_t left_ = 0;  // of the sum in its matrix, from the latest step on
};

template <typename T>
class PortableGradient {
 public:
  static constexpr Major kRows = Major::kExtent, kFeatures = Major::kExtent;
  static constexpr bool kIsGradient = true;
  Chunks<T, kRows> rows, features;

  __device__ __forceinline__ PortableGradient(const PortableParams& p, const Tile& tile)
      : p_(p), tile_(tile) {
    rows.aim(p.rows.data, p.rows.pitch, tile.row, rows.element(), tile.rows, 0);
    features.aim(p.features[0].data, p.features[0].pitch, tile.feature, rows.element(),
                 p.tiling.features - tile.feature, 0);
    look_up(0);
  }

  __device__ __forceinline__ uint32_t steps() const {
    return divide_up(tile_.group_rows, kStepDepth<T>);
  }

  __device__ __forceinline__ void seek(uint32_t step) {
    const bool gathers = p_.row_tokens != nullptr;
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass) {
      const uint32_t row = tile_.group_first + step * kStepDepth<T> + rows.line(pass);
      rows.indices[pass] = gathers && !p_.gathers_right ? tokens_[pass] : row;
      features.indices[pass] = gathers && p_.gathers_right ? tokens_[pass] : row;
    }
    rows.lines[0] = rows.lines[1] = features.lines[0] = features.lines[1] = left(step);
    look_up(step + 1);
  }

 private:
  __device__ __forceinline__ uint32_t left(uint32_t step) const {
    return step < steps() ? tile_.group_rows - step * kStepDepth<T> : 0;
  }

  __device__ __forceinline__ void look_up(uint32_t step) {
    const uint32_t* tokens = p_.row_tokens + tile_.group_first + step * kStepDepth<T>;
    const uint32_t count = p_.row_tokens ? left(step) : 0;
#pragma unroll
    for (int pass = 0; pass < kCopyPasses; ++pass)
      tokens_[pass] = rows.line(pass) < count ? tokens[rows.line(pass)] : 0;
  }

  const PortableParams& p_;
  const Tile& tile_;
  uint32_t tokens_[kCopyPasses];
};

}  // namespace moeloom
