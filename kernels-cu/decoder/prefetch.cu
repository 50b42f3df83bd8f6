// Starts to bring tensors into L2, so that memory works while kernels that wait on latency run.

#include "../common/launch.cuh"
#include "../common/operands.cuh"

namespace moeloom {

constexpr uint32_t kPieceBytes = 4096;
constexpr int kMostRanges = 4;

struct PrefetchParams {
  const char* starts[kMostRanges];
  uint32_t bytes[kMostRanges];
};

// Thread i of the grid takes piece i of each range in turn, so the first range arrives first.
__device__ __forceinline__ void prefetch_pieces(const PrefetchParams& p) {
  wait_for_inputs();
  const uint32_t step = gridDim.x * blockDim.x * kPieceBytes;
#pragma unroll 1
  for (int range = 0; range < kMostRanges; ++range) {
    const uint32_t first = (threadIdx.x * gridDim.x + blockIdx.x) * kPieceBytes;
#pragma unroll 1
    for (uint32_t offset = first; offset < p.bytes[range]; offset += step) {
      prefetch_range(p.starts[range] + offset, min(kPieceBytes, p.bytes[range] - offset));
    }
  }
}

MOELOOM_KERNEL(prefetch, PrefetchParams, (32), prefetch_pieces(p))

}  // namespace moeloom
