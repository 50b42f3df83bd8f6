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
  uint32_t streaming;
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
      if (output.streaming)
        __stcs(reinterpret_cast<uint4*>(target), __builtin_bit_cast(uint4, chunk));
      else
        __stwb(reinterpret_cast<uint4*>(target), __builtin_bit_cast(uint4, chunk));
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
        if (first + i * kStep >= tile.rows) break;
        T* target = column + places[i] * output.row_stride;
        if constexpr (std::is_same_v<T, float>) {
          if (output.kind == Epilogue::kAddF32) {
            const Chunk old = read(target, valid), sum = values[i];
            values[i] = Chunk::rounded([&](int j) { return old[j] + sum[j]; });
          }
        }
        write(target, values[i], valid);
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

  // The staged values are G. Loads run kAhead rows ahead, since few warps share the latency.
  __device__ __forceinline__ void swiglu_backward(const float* row_weights) const {
    constexpr int kStep = kThreads / kChunks, kAhead = 3;
    const uint32_t chunk = thread % kChunks, valid = valid_in(chunk), first_row = thread / kChunks;
    // Idle lanes repeat the tile's first chunk, so that the whole warp stays together.
    const uint64_t width = tiling.features,
                   feature = tile.feature + (valid ? chunk * kPerChunk : 0);
    const T* saved = static_cast<const T*>(output.pre_activations) + tile.row * 2 * width + feature;
    Chunk gates[kAhead], ups[kAhead];
    const auto fetch = [&](int slot, uint32_t row) {
      const T* source = saved + min(row, tile.rows - 1) * 2 * width;
      gates[slot] = read(source, valid);
      ups[slot] = read(source + width, valid);
    };
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) fetch(slot, first_row + slot * kStep);
    // Each 8 lanes cover a 128-byte line of gate and one of up; they share out the later rows.
    for (uint32_t row = first_row + (kAhead + chunk % 8) * kStep; row < tile.rows;
         row += 8 * kStep) {
      prefetch_to_l2(saved + row * 2 * width);
      prefetch_to_l2(saved + (row * 2 + 1) * width);
    }
    for (uint32_t base = 0; base < tile.rows; base += kAhead * kStep) {
#pragma unroll
      for (int slot = 0; slot < kAhead; ++slot) {
        const uint32_t row = base + slot * kStep + first_row, real = min(row, tile.rows - 1);
        const Chunk gate = gates[slot], up = ups[slot], grad = staged(real, chunk);
        fetch(slot, row + kAhead * kStep);
        finish_row(row, feature, row < tile.rows ? valid : 0, gate, up, grad, row_weights[real]);
      }
    }
  }

 private:
  __device__ __forceinline__ static Chunk rounded(const float (&values)[kPerChunk]) {
    return Chunk::rounded([&](int i) { return values[i]; });
  }

  __device__ __forceinline__ void finish_row(uint32_t row, uint64_t feature, uint32_t valid,
                                             Chunk gate, Chunk up, Chunk grad, float weight) const {
    float grad_gate[kPerChunk], grad_up[kPerChunk], weighted[kPerChunk], dot = 0.0f;
#pragma unroll
    for (int i = 0; i < kPerChunk; ++i) {
      const Activation activation = swiglu(gate[i], up[i]);
      if (kAligned || i < valid) dot = fmaf(grad[i], activation.value, dot);
      grad_gate[i] = weight * grad[i] * activation.by_gate;
      grad_up[i] = weight * grad[i] * activation.by_up;
      weighted[i] = weight * activation.value;
    }
    const uint64_t width = tiling.features, before = (tile.row + row) * width;
    if (valid) {
      T* target = static_cast<T*>(output.values) + 2 * before + feature;
      write(target, rounded(grad_gate), valid);
      write(target + width, rounded(grad_up), valid);
      if (output.weighted_activations) {
        target = static_cast<T*>(output.weighted_activations) + before + feature;
        write(target, rounded(weighted), valid);
      }
    }
    dot = warp_sum<kChunks>(valid ? dot : 0.0f);
    if (output.dots && valid && thread % kChunks == 0) {
      output.dots[uint64_t{tile.feature / kFeatures} * tiling.packed_rows + tile.row + row] = dot;
    }
  }
};

}  // namespace moeloom
