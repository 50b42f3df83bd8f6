// What happens to a finished tile. Every main loop leaves its tile in shared memory as swizzled
// rows, rounded to the output's type, and these functions take it from there 16 bytes at a time.
#pragma once

#include "../common/async_copy.cuh"
#include "../common/element.cuh"
#include "../common/warp.cuh"
#include "activation.cuh"
#include "tiles.cuh"

namespace moeloom {

enum class Epilogue : uint32_t { kStore, kStoreF32, kAddF32, kSwiGlu, kSwiGluBackward };

struct Output {
  void* values;                // the product, the activations, or the pre-activations' gradient
  uint64_t row_stride;         // of `values`, in elements
  uint64_t group_stride;       // 0 in a projection
  const uint32_t* row_slots;   // with a plain store, scatters the rows; may be null
  void* pre_activations;       // [rows, 2 features]; may be null in the forward pass
  void* weighted_activations;  // [rows, features]; may be null
  const float* slot_weights;
  float* dots;  // [feature tiles, packed rows]: each tile's share of ⟨G, A⟩; may be null
  Epilogue kind;
  uint32_t aligned;  // whether all of these are whole, aligned chunks
};

// kThreads threads working on a staged tile with kFeatures features a row.
template <typename T, int kFeatures, int kThreads, bool kAligned>
struct StagedTile {
  using Chunk = Vector<T>;
  static constexpr int kPerChunk = kVectorWidth<T>;
  static constexpr int kChunks = kFeatures / kPerChunk;
  static constexpr uint32_t kPitch = kFeatures * sizeof(T);
  static_assert(kChunks <= 32, "a row's dot product is summed within a warp");

  const Output& output;
  const Tiling& tiling;
  const Tile& tile;
  uint32_t staging;
  uint32_t thread;

  __device__ __forceinline__ Chunk staged(uint32_t row, uint32_t chunk) const {
    return __builtin_bit_cast(Chunk, load_shared_chunk(staging + swizzled(row, chunk, kPitch)));
  }

  // How many of a chunk's features the output has.
  __device__ __forceinline__ uint32_t valid_in(uint32_t chunk) const {
    const uint32_t left = tiling.features - tile.feature, first = chunk * kPerChunk;
    if constexpr (kAligned) return first < left ? kPerChunk : 0;
    return first < left ? min(left - first, kPerChunk) : 0;
  }

  __device__ __forceinline__ static Chunk read(const T* source, uint32_t valid) {
    if constexpr (kAligned) {
      return __builtin_bit_cast(Chunk, __ldcs(reinterpret_cast<const uint4*>(source)));
    } else {
      return Chunk::rounded([=](uint32_t i) { return i < valid ? to_float(source[i]) : 0.0f; });
    }
  }

  __device__ __forceinline__ void write(T* target, Chunk chunk, uint32_t valid) const {
    if constexpr (kAligned) {
      // Predicated by hand: a branch would keep the compiler from interleaving the chunks' work.
      const uint4 bits = __builtin_bit_cast(uint4, chunk);
      asm volatile(
          "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n@p st.global.cs.v4.b32 [%0], "
          "{%1,%2,%3,%4};\n}" ::"l"(target),
          "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(valid));
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kPerChunk; ++i) {
        if (i < valid) target[i] = from_float<T>(chunk[i]);
      }
    }
  }

  __device__ __forceinline__ void store() const {
    const uint32_t chunk = thread % kChunks, valid = valid_in(chunk);
    if (!valid) return;
    T* column = static_cast<T*>(output.values) + tile.group * output.group_stride + tile.feature +
                chunk * kPerChunk;
    constexpr int kStep = kThreads / kChunks, kBatch = 4;
    for (uint32_t first = thread / kChunks; first < tile.rows; first += kBatch * kStep) {
      Chunk values[kBatch];
      uint32_t places[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t row = min(first + i * kStep, tile.rows - 1);
        values[i] = staged(row, chunk);
        places[i] = output.row_slots ? output.row_slots[tile.row + row] : tile.row + row;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t wanted = valid * (first + i * kStep < tile.rows);
        T* target = column + places[i] * output.row_stride;
        if constexpr (std::is_same_v<T, float>) {
          if (output.kind == Epilogue::kAddF32 && wanted) {
            const Chunk old = read(target, valid), sum = values[i];
            values[i] = Chunk::rounded([&](int j) { return old[j] + sum[j]; });
          }
        }
        write(target, values[i], wanted);
      }
    }
  }

  // A staged row is kFeatures / 2 gate values, then their up values.
  __device__ __forceinline__ void swiglu_forward() const {
    constexpr int kHalf = kChunks / 2;
    const uint32_t chunk = thread % kHalf, valid = valid_in(chunk);
    if (!valid) return;
    const uint64_t width = tiling.features, feature = tile.feature + chunk * kPerChunk;
#pragma unroll 2
    for (uint32_t row = thread / kHalf; row < tile.rows; row += kThreads / kHalf) {
      const Chunk gate = staged(row, chunk), up = staged(row, kHalf + chunk);
      const uint64_t before = (tile.row + row) * width;
      if (output.pre_activations) {
        T* saved = static_cast<T*>(output.pre_activations) + 2 * before + feature;
        write(saved, gate, valid);
        write(saved + width, up, valid);
      }
      const auto activations = Chunk::rounded([&](int i) { return swiglu(gate[i], up[i]).value; });
      write(static_cast<T*>(output.values) + before + feature, activations, valid);
    }
  }

  // Fetches the rows' routing weights for swiglu_backward. Needs no staged values.
  __device__ __forceinline__ void fetch_row_weights(float* row_weights) const {
    for (uint32_t row = thread; row < tile.rows; row += kThreads) {
      row_weights[row] = output.slot_weights[output.row_slots[tile.row + row]];
    }
  }

  // The staged values are G. Eight lanes share a row, and each chunk's registers are refilled from
  // the next row as soon as they are used, since few warps are there to hide the latency.
  __device__ __forceinline__ void swiglu_backward(const float* row_weights) const {
    constexpr int kStep = kThreads / 8, kParts = kChunks / 8, kPartWidth = 8 * kPerChunk;
    const uint64_t width = tiling.features, feature = tile.feature + thread % 8 * kPerChunk;
    const T* saved = static_cast<const T*>(output.pre_activations) + tile.row * 2 * width + feature;
    Chunk gates[kParts] = {}, ups[kParts] = {};
    const auto valid_at = [&](int part, uint32_t row) {
      return valid_in(8 * part + thread % 8) * (row < tile.rows);
    };
    const auto fetch = [&](int part, uint32_t row) {
      const T* source = saved + row * 2 * width + part * kPartWidth;
      const uint32_t valid = valid_at(part, row);
      if (valid) gates[part] = read(source, valid), ups[part] = read(source + width, valid);
    };
#pragma unroll
    for (int part = 0; part < kParts; ++part) fetch(part, thread / 8);
    // The lanes of a row share out its lines of gate and up.
    for (uint32_t row = thread / 8 + kStep; valid_at(thread % kParts, row); row += kStep) {
      prefetch_to_l2(saved + (row * 2 + thread / kParts % 2) * width +
                     thread % kParts * kPartWidth);
    }
#pragma unroll 1
    for (uint32_t first = 0; first < tile.rows; first += kStep) {
      const uint32_t row = first + thread / 8;
      const uint64_t before = (tile.row + row) * width;
      T* grad_pre = static_cast<T*>(output.values) + 2 * before + feature;
      T* weighted = static_cast<T*>(output.weighted_activations) + before + feature;
      const float weight = row_weights[row];
      float dot = 0.0f;
      Chunk grad = staged(row, thread % 8);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint32_t valid = valid_at(part, row);
        const Chunk next_grad = part + 1 < kParts ? staged(row, 8 * (part + 1) + thread % 8) : grad;
        const Backward results = backward(gates[part], ups[part], grad, weight, valid);
        fetch(part, row + kStep);
        dot += valid ? results.dot : 0.0f;
        write(grad_pre + part * kPartWidth, results.gate, valid);
        write(grad_pre + width + part * kPartWidth, results.up, valid);
        write(weighted + part * kPartWidth, results.weighted,
              output.weighted_activations ? valid : 0);
        grad = next_grad;
      }
      dot = warp_sum<8>(dot);
      if (output.dots && row < tile.rows && thread % 8 == 0) {
        output.dots[uint64_t{tile.feature / kFeatures} * tiling.packed_rows + tile.row + row] = dot;
      }
    }
  }

 private:
  struct Backward {
    Chunk gate, up, weighted;
    float dot;
  };

  __device__ __forceinline__ static Backward backward(Chunk gate, Chunk up, Chunk grad,
                                                      float weight, uint32_t valid) {
    Activation activations[kPerChunk];
    float dot = 0.0f;
#pragma unroll
    for (int i = 0; i < kPerChunk; ++i) {
      activations[i] = swiglu(gate[i], up[i]);
      if (kAligned || i < valid) dot = fmaf(grad[i], activations[i].value, dot);
    }
    return {Chunk::rounded([&](int i) { return weight * grad[i] * activations[i].by_gate; }),
            Chunk::rounded([&](int i) { return weight * grad[i] * activations[i].by_up; }),
            Chunk::rounded([&](int i) { return weight * activations[i].value; }), dot};
  }
};

}  // namespace moeloom
