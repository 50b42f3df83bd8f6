// Strided copies, converting between floating-point types where they differ.
#include "../common/element.cuh"
#include "../common/launch.cuh"

namespace moeloom {

constexpr int kMaxAxes = 8;
constexpr int kCopyThreads = 256;
constexpr int kRun = 8;
constexpr int kTile = 32;

enum class CopyMode : uint32_t {
  kElements,
  // Axis 0 counts aligned, dense runs of kRun elements.
  kRuns,
  // The target is dense along axis 0 and the source along axis 1. A block moves one tile.
  kTiles,
};

struct Axis {
  uint64_t extent;
  uint64_t source_stride;
  uint64_t target_stride;
};

struct CopyParams {
  const void* source;
  void* target;
  Axis axes[kMaxAxes];  // innermost first
  uint64_t count;       // of elements or runs
  uint32_t rank;
  CopyMode mode;
};

template <typename Source, typename Target>
struct Cursor {
  const Source* source;
  Target* target;

  // Moves to the position with the given flat index over the axes from `first_axis` on.
  __device__ __forceinline__ Cursor(const CopyParams& p, uint32_t first_axis, uint64_t index)
      : source(static_cast<const Source*>(p.source)), target(static_cast<Target*>(p.target)) {
    for (uint32_t axis = first_axis; axis < p.rank; ++axis) {
      const uint64_t outer = axis + 1 == p.rank ? 0 : index / p.axes[axis].extent;
      const uint64_t position = index - outer * p.axes[axis].extent;
      source += position * p.axes[axis].source_stride;
      target += position * p.axes[axis].target_stride;
      index = outer;
    }
  }
};

template <int N, typename Source, typename Target>
__device__ __forceinline__ void move(const Source* source, Target* target) {
  const auto values = Vector<Source, N>::load(source);
  if constexpr (std::is_same_v<Source, Target>) {
    values.store(target);
  } else {
    Vector<Target, N>::rounded([&](int i) { return values[i]; }).store(target);
  }
}

template <typename Source, typename Target>
__device__ __forceinline__ void transpose_tile(const CopyParams& p) {
  __shared__ Source tile[kTile][kTile + 1];
  const Axis inner = p.axes[0], outer = p.axes[1];
  const uint32_t inner_tiles = (inner.extent + kTile - 1) / kTile;
  const uint32_t outer_tiles = (outer.extent + kTile - 1) / kTile;
  const uint64_t inner_first = uint64_t{blockIdx.x % inner_tiles} * kTile;
  const uint64_t outer_first = uint64_t{blockIdx.x / inner_tiles % outer_tiles} * kTile;
  const Cursor<Source, Target> cursor(p, 2, blockIdx.x / inner_tiles / outer_tiles);
  const uint32_t lane = threadIdx.x % kTile;
#pragma unroll
  for (int pass = 0; pass < kTile; pass += kCopyThreads / kTile) {
    const uint32_t line = pass + threadIdx.x / kTile;
    const uint64_t i = inner_first + line, o = outer_first + lane;
    if (i < inner.extent && o < outer.extent) {
      tile[line][lane] = cursor.source[i * inner.source_stride + o];
    }
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < kTile; pass += kCopyThreads / kTile) {
    const uint32_t line = pass + threadIdx.x / kTile;
    const uint64_t i = inner_first + lane, o = outer_first + line;
    if (i < inner.extent && o < outer.extent) {
      move<1>(&tile[lane][line], cursor.target + o * outer.target_stride + i);
    }
  }
}

template <typename Source, typename Target>
__device__ __forceinline__ void copy(const CopyParams& p) {
  wait_for_inputs();
  if (p.mode == CopyMode::kTiles) return transpose_tile<Source, Target>(p);
  if (grid_thread_index() >= p.count) return;
  const Cursor<Source, Target> cursor(p, 0, grid_thread_index());
  if (p.mode == CopyMode::kRuns) {
    move<kRun>(cursor.source, cursor.target);
  } else {
    move<1>(cursor.source, cursor.target);
  }
}

MOELOOM_KERNEL(copy_1, CopyParams, (kCopyThreads), copy<uint8_t, uint8_t>(p))
MOELOOM_KERNEL(copy_2, CopyParams, (kCopyThreads), copy<uint16_t, uint16_t>(p))
MOELOOM_KERNEL(copy_4, CopyParams, (kCopyThreads), copy<uint32_t, uint32_t>(p))
MOELOOM_KERNEL(copy_8, CopyParams, (kCopyThreads), copy<uint64_t, uint64_t>(p))
MOELOOM_KERNEL(copy_f32_to_f16, CopyParams, (kCopyThreads), copy<float, f16>(p))
MOELOOM_KERNEL(copy_f32_to_bf16, CopyParams, (kCopyThreads), copy<float, bf16>(p))
MOELOOM_KERNEL(copy_f16_to_f32, CopyParams, (kCopyThreads), copy<f16, float>(p))
MOELOOM_KERNEL(copy_f16_to_bf16, CopyParams, (kCopyThreads), copy<f16, bf16>(p))
MOELOOM_KERNEL(copy_bf16_to_f32, CopyParams, (kCopyThreads), copy<bf16, float>(p))
MOELOOM_KERNEL(copy_bf16_to_f16, CopyParams, (kCopyThreads), copy<bf16, f16>(p))

}  // namespace moeloom
