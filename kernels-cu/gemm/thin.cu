// A dense product with a small f32 output, such as the router's logits for a small batch. Each sum
// is one long chain, so the time is all latency: tiles are tiny, to use many multiprocessors, and
// load as much of their operands at once as fits.
#include "../common/async_copy.cuh"
#include "../common/barrier.cuh"
#include "../common/launch.cuh"
#include "../common/mma.cuh"
#include "../common/warp.cuh"
#include "../common/wgmma.cuh"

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

// A step is 512 bytes of every line, kept as four swizzled panels of 128 bytes.
constexpr uint32_t kStepBytes = 512, kPanels = 4;

// One warp multiplies each 16×8 of a tile, whose lines are kRows of input, then kFeatures of
// weights.
template <typename T, uint32_t kRows, uint32_t kFeatures>
struct WarpSums {
  static constexpr int kStepsInFlight = 0;
  float sums[4] = {};

  __device__ __forceinline__ static uint32_t row() {
    return threadIdx.x / 32 / (kFeatures / 8) * 16;
  }
  __device__ __forceinline__ static uint32_t feature() {
    return threadIdx.x / 32 % (kFeatures / 8) * 8;
  }

  __device__ __forceinline__ void add_step(uint32_t stage, bool) {
    __syncthreads();
    if (row() >= kRows) return;
    const uint32_t lane = lane_index();
    uint32_t a[4 * kPanels][4], b[2 * kPanels][4];
#pragma unroll
    for (uint32_t i = 0; i < 4 * kPanels; ++i) {
      const uint32_t panel = stage + i / 4 * (kRows + kFeatures) * 128, chunk = i % 4 * 2;
      if (i % 2 == 0)
        load_matrices(b[i / 2], panel + swizzled(kRows + feature() + lane % 8, chunk + lane / 8));
      load_matrices(a[i], panel + swizzled(row() + lane % 16, chunk + lane / 16));
    }
#pragma unroll
    for (uint32_t i = 0; i < 4 * kPanels; ++i)
      mma<T>(sums, a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
  }

  // Calls visit(row, feature, sum).
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 && row() < kRows; ++i) {
      visit(row() + lane_index() / 4 + i / 2 * 8, feature() + lane_index() % 4 * 2 + i % 2,
            sums[i]);
    }
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// A chain of wgmma advances faster than one of mma.sync. Its 64 rows are the 8 of weights,
// repeated.
template <typename T>
struct WarpSums<T, 16, 8> {
  static constexpr int kStepsInFlight = 1;
  float sums[8];

  __device__ __forceinline__ void add_step(uint32_t stage, bool is_first) {
    fence_async_proxy();
    __syncthreads();
    if (__shfl_sync(kFullWarp, threadIdx.x, 0) >= 128) return;
    const uint64_t weights = operand_descriptor(stage + 16 * 128, 0),
                   input = operand_descriptor(stage);
    begin_wgmma();
#pragma unroll
    for (uint32_t i = 0; i < 4 * kPanels; ++i) {
      const uint32_t slice = (i / 4 * 24 * 128 + i % 4 * kSliceBytes<Major::kDepth>) >> 4;
      wgmma<T, 16, Major::kDepth, Major::kDepth>(sums, weights + slice, input + slice,
                                                 i || !is_first);
    }
    commit_wgmma();
    wait_for_wgmma<kStepsInFlight>();
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    wait_for_wgmma<0>();
    pin_registers<8>(sums);
#pragma unroll
    for (int i = 0; i < 4 && threadIdx.x < 32; ++i) {
      visit(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, lane_index() / 4, sums[i / 2 * 4 + i % 2]);
    }
  }
};
#endif

// Each warp loads one line in every eight.
template <typename T, uint32_t kRows, uint32_t kFeatures>
__device__ __forceinline__ void thin_product(const ThinParams& p) {
  using Sums = WarpSums<T, kRows, kFeatures>;
  constexpr uint32_t kLines = kRows + kFeatures, kStageBytes = kLines * kStepBytes;
  constexpr uint32_t kStages = (96 << 10) / kStageBytes,
                     kAhead = kStages - 1 - Sums::kStepsInFlight;
  extern __shared__ __align__(1024) char shared[];
  const uint32_t stages = shared_address(shared), lane = lane_index(), warp = threadIdx.x / 32;
  const uint32_t first_row = blockIdx.y * kRows, first_feature = blockIdx.x * kFeatures;

  // Null for a line past the edge, whose sums are dropped.
  const char* sources[kLines / 8];
#pragma unroll
  for (uint32_t pass = 0; pass < kLines / 8; ++pass) {
    const uint32_t row = first_row + 8 * pass + warp,
                   feature = first_feature + 8 * pass + warp - kRows;
    if (8 * pass < kRows) {
      sources[pass] = row < p.rows ? p.input + row * p.input_pitch : nullptr;
    } else {
      sources[pass] = feature < p.features ? p.weights + feature * p.weight_pitch : nullptr;
      // L2 is coherent, so a prefetch need not wait for the predecessor.
      for (uint32_t offset = 128 * lane; sources[pass] && offset < p.row_bytes; offset += 128 * 32)
        prefetch_to_l2(sources[pass] + offset);
    }
  }
  const auto load = [&](uint32_t step) {
    const uint32_t offset = step * kStepBytes + 16 * lane;
    const uint32_t target =
        stages + step % kStages * kStageBytes + lane / 8 * kLines * 128 + swizzled(warp, lane % 8);
#pragma unroll
    for (uint32_t pass = 0; pass < kLines / 8; ++pass) {
      copy_chunk_async(target + pass * 1024, sources[pass] + offset, offset < p.row_bytes,
                       sources[pass] && step * kStepBytes < p.row_bytes);
    }
    commit_copies();
  };
  wait_for_inputs();
#pragma unroll
  for (uint32_t step = 0; step < kAhead; ++step) load(step);
  Sums sums;
  for (uint32_t step = 0; step * kStepBytes < p.row_bytes; ++step) {
    wait_for_copies<kAhead - 1>();
    sums.add_step(stages + step % kStages * kStageBytes, step == 0);
    load(step + kAhead);
  }
  sums.for_each([&](uint32_t row, uint32_t feature, float sum) {
    row += first_row, feature += first_feature;
    if (row < p.rows && feature < p.features) p.output[row * p.output_stride + feature] = sum;
  });
}

template <typename T>
__device__ __forceinline__ void thin_16x8(const ThinParams& p) {
  thin_product<T, 16, 8>(p);
}

template <typename T>
__device__ __forceinline__ void thin_32x32(const ThinParams& p) {
  thin_product<T, 32, 32>(p);
}

MOELOOM_HALF_KERNELS(thin_16x8, ThinParams, kThinThreads, 2)
MOELOOM_HALF_KERNELS(thin_32x32, ThinParams, kThinThreads, 2)

}  // namespace moeloom
