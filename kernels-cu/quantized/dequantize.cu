// Quantised matrices, or chosen rows of one, as floating-point values.

#include "../common/heads.cuh"
#include "../common/launch.cuh"
#include "formats.cuh"

namespace moeloom {

struct DequantizeParams {
  Weights weights;
  Scales scales;
  Heads output;             // [matrices, rows, width]
  const uint32_t* indices;  // each output row's stored row, or null
  const uint32_t* offsets;  // if not null, a matrix whose two offsets are equal is skipped
  uint32_t rows;
  uint32_t stored_rows;
  uint32_t width;
};

constexpr int kWarps = 8;

// A warp for each row, and the grid's y for the matrices.
template <typename Format, typename T, int N>
__device__ __forceinline__ void dequantize(const DequantizeParams& p) {
  const uint64_t row = grid_thread_index() / 32;
  const uint32_t matrix = blockIdx.y;
  wait_for_inputs();
  if (row >= p.rows || (p.offsets && p.offsets[matrix] == p.offsets[matrix + 1])) return;
  const uint32_t wanted = p.indices ? p.indices[row] : row;
  T* output = p.output.at<T>(matrix, row);
  const auto fill = [&](auto values_at) {
#pragma unroll 4
    for (uint64_t column = threadIdx.x % 32 * N; column < p.width; column += 32 * N) {
      const Vector<float, N> values = values_at(column);
      Vector<T, N>::rounded([&](int i) { return values[i]; }).store(output + column);
    }
  };
  if (wanted >= p.stored_rows) {
    return fill([](uint32_t) { return Vector<float, N>::rounded([](int) { return NAN; }); });
  }
  const QuantizedRow stored = {p.weights.row(matrix, wanted), p.scales.row(matrix, wanted)};
  fill([&](uint32_t column) { return decode_at<Format, N>(stored, column); });
}

#define MOELOOM_DEQUANTIZE(Format, T, suffix)                                    \
  MOELOOM_KERNEL(dequantize_aligned_##suffix, DequantizeParams, (32 * kWarps),   \
                 dequantize<Format, T, 8>(p))                                    \
  MOELOOM_KERNEL(dequantize_unaligned_##suffix, DequantizeParams, (32 * kWarps), \
                 dequantize<Format, T, 1>(p))

MOELOOM_FLOAT_FORMATS(MOELOOM_DEQUANTIZE)

}  // namespace moeloom
