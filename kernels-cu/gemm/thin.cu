// A dense product with a small f32 output, such as the router's logits for a small batch. Each sum
// is one long chain, so the time is all latency: tiles are tiny, to use many multiprocessors, and
// load as much of their operands at once as fits.
#include "../common/async_copy.cuh"
#include "../common/launch.cuh"
#include "../common/mma.cuh"
#include "../common/warp.cuh"

namespace moeloom {

struct ThinParams {
  const char* input;
  const char* weights;
  float* output;
  uint64_t input_pitch, weight_pitch;  // bytes
  uint64_t output_stride;
  uint32_t rows, features, row_bytes;
};

constexpr uint32_t kThinThreads = 256;

// One warp multiplies each 16×8 of the tile, and all of them load.
template <typename T, uint32_t kRows, uint32_t kFeatures, uint32_t kStepBytes, int kStages>
__device__ __forceinline__ void thin_product(const ThinParams& p) {
  constexpr uint32_t kLines = kRows + kFeatures, kChunks = kStepBytes / 16;
  constexpr uint32_t kLinesPerPass = kThinThreads / kChunks, kStageBytes = kLines * kStepBytes;
  static_assert(kStages * kStageBytes == 96 << 10, "the launcher gives this much");
  extern __shared__ __align__(128) char shared[];
  const uint32_t stages = shared_address(shared), lane = lane_index(), warp = threadIdx.x / 32;
  const uint32_t first_row = blockIdx.y * kRows, first_feature = blockIdx.x * kFeatures;

  // Null for a line past the edge, whose sums are dropped.
  const char* sources[kLines / kLinesPerPass];
  const uint32_t column = threadIdx.x % kChunks * 16;
#pragma unroll
  for (uint32_t pass = 0; pass < kLines / kLinesPerPass; ++pass) {
    const uint32_t line = pass * kLinesPerPass + threadIdx.x / kChunks;
    const uint32_t row = first_row + line, feature = first_feature + line - kRows;
    if (pass * kLinesPerPass < kRows) {
      sources[pass] = row < p.rows ? p.input + row * p.input_pitch : nullptr;
    } else {
      sources[pass] = feature < p.features ? p.weights + feature * p.weight_pitch : nullptr;
      // L2 is coherent, so a prefetch need not wait for the predecessor.
      for (uint32_t offset = 8 * column; sources[pass] && offset < p.row_bytes;
           offset += 8 * kStepBytes) {
        prefetch_to_l2(sources[pass] + offset);
      }
    }
  }
  const auto load = [&](uint32_t step) {
    const uint32_t offset = step * kStepBytes + column;
    const uint32_t target = stages + step % kStages * kStageBytes +
                            swizzled(threadIdx.x / kChunks, column / 16, kStepBytes);
#pragma unroll
    for (uint32_t pass = 0; pass < kLines / kLinesPerPass; ++pass) {
      copy_chunk_async(target + pass * kLinesPerPass * kStepBytes, sources[pass] + offset,
                       offset < p.row_bytes, sources[pass] && step * kStepBytes < p.row_bytes);
    }
    commit_copies();
  };
  wait_for_inputs();
#pragma unroll
  for (uint32_t step = 0; step < kStages - 1; ++step) load(step);

  const uint32_t row = warp / (kFeatures / 8) * 16, feature = warp % (kFeatures / 8) * 8;
  float sums[4] = {};
  for (uint32_t step = 0; step * kStepBytes < p.row_bytes; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const uint32_t stage = stages + step % kStages * kStageBytes;
    uint32_t a[kChunks / 2][4], b[kChunks / 4][4];
    if (row < kRows) {
#pragma unroll
      for (uint32_t i = 0; i < kChunks / 2; ++i) {
        if (i % 2 == 0)
          load_matrices(b[i / 2],
                        stage + swizzled(kRows + feature + lane % 8, 2 * i + lane / 8, kStepBytes));
        load_matrices(a[i], stage + swizzled(row + lane % 16, 2 * i + lane / 16, kStepBytes));
      }
#pragma unroll
      for (uint32_t i = 0; i < kChunks / 2; ++i)
        mma<T>(sums, a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
    load(step + kStages - 1);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t r = first_row + row + lane / 4 + i / 2 * 8,
                   f = first_feature + feature + lane % 4 * 2 + i % 2;
    if (row < kRows && r < p.rows && f < p.features) p.output[r * p.output_stride + f] = sums[i];
  }
}

template <typename T>
__device__ __forceinline__ void thin_16x8(const ThinParams& p) {
  thin_product<T, 16, 8, 512, 8>(p);
}

template <typename T>
__device__ __forceinline__ void thin_32x32(const ThinParams& p) {
  thin_product<T, 32, 32, 512, 3>(p);
}

MOELOOM_HALF_KERNELS(thin_16x8, ThinParams, kThinThreads, 2)
MOELOOM_HALF_KERNELS(thin_32x32, ThinParams, kThinThreads, 2)

}  // namespace moeloom
