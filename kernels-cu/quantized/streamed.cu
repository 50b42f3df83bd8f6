// A projection by quantised weights for groups of few rows, which streams them as the few-token
// kernels do. A block takes a tile of up to 8 rows, and its warps share out the features.
#include "../common/launch.cuh"
#include "../few_tokens/stream.cuh"
#include "../gemm/epilogue.cuh"

namespace moeloom {

struct StreamedParams {
  Tiling tiling;
  Output output;
  Weights weights[2];  // the second is `up` in SwiGLU
  Scales scales[2];
  const char* input;
  uint64_t input_pitch;
  const uint32_t* row_tokens;  // null unless the input is gathered
  uint32_t depth;
  uint32_t input_rows;  // the most in a tile
};

constexpr int kStages = 3;

// `sums` has rows 2(lane % 4) and the next, at feature lane / 4, then 8 features on or for `up`.
template <typename T>
__device__ __forceinline__ void store_sums(const StreamedParams& p, const Tile& tile,
                                           uint32_t first, const float (&sums)[4]) {
  const Output& output = p.output;
  const uint64_t width = p.tiling.features, feature = uint64_t{first} + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t index = lane_index() % 4 * 2 + i;
    if (index >= tile.rows || feature >= width) continue;
    const uint64_t row = output.row_slots ? output.row_slots[tile.row + index] : tile.row + index;
    const uint64_t place = row * output.row_stride + feature;
    const T near = from_float<T>(sums[i]), far = from_float<T>(sums[i + 2]);
    T* values = static_cast<T*>(output.values) + place;
    if (output.kind == Epilogue::kSwiGlu) {
      *values = from_float<T>(swiglu(to_float(near), to_float(far)).value);
      T* saved = static_cast<T*>(output.pre_activations) + 2 * row * width + feature;
      if (output.pre_activations) saved[0] = near, saved[width] = far;
    } else if (output.kind == Epilogue::kStoreF32) {
      float* wide = static_cast<float*>(output.values) + place;
      wide[0] = sums[i];
      if (feature + 8 < width) wide[8] = sums[i + 2];
    } else {
      values[0] = near;
      if (feature + 8 < width) values[8] = far;
    }
  }
}

template <typename Format, typename T>
__device__ __forceinline__ void streamed(const StreamedParams& p) {
  extern __shared__ __align__(128) char shared[];
  wait_for_inputs();
  const Tile tile = TileWalker(p.tiling).find(blockIdx.x);
  if (!tile.exists) return;
  const bool is_swiglu = p.output.kind == Epilogue::kSwiGlu;
  const uint32_t per_unit = is_swiglu ? 8 : 16, left = p.tiling.features - tile.feature;
  const Units units = {warp_index(), blockDim.x / 32,
                       divide_up(min(left, p.tiling.tile_features), per_unit), 2 * p.depth};
  auto weights = read_weights<Format>(units, [&](uint32_t unit, uint32_t row) {
    const uint32_t index = tile.feature + min(unit * per_unit + row % per_unit, left - 1);
    return QuantizedRow{p.weights[row / per_unit].row(tile.group, index),
                        p.scales[row / per_unit].row(tile.group, index)};
  });
  auto inputs = read_inputs<Format, 8>(units, [&](uint32_t, uint32_t index) -> const char* {
    if (index >= tile.rows) return nullptr;
    return p.input +
           (p.row_tokens ? p.row_tokens[tile.row + index] : tile.row + index) * p.input_pitch;
  });
  const Ring<T, kStages, Format> ring(shared, p.input_rows);
  ring.run(units, weights, inputs, [&](uint32_t unit, const float (&sums)[4]) {
    store_sums<T>(p, tile, tile.feature + unit * per_unit, sums);
  });
}

#define MOELOOM_STREAMED(Format, T, suffix) \
  MOELOOM_KERNEL(streamed_##suffix, StreamedParams, (128, 2), streamed<Format, T>(p))

MOELOOM_HALF_FORMATS(MOELOOM_STREAMED)

}  // namespace moeloom
