// One warp streaming 16 rows of weights past a job's inputs, through its own ring of stages.
// The sum runs in order on the tensor cores, so it has the bits of the large GEMMs.
#pragma once

#include "../common/async_copy.cuh"
#include "../common/mma.cuh"
#include "jobs.cuh"

namespace moeloom {

// The bytes of each row in a stage. A stage has the 16 rows of weights, then the inputs.
constexpr uint32_t kStepBytes = 256;

template <typename T, int kStages>
class WeightStream {
 public:
  // Sums `depth` elements of each row.
  __device__ __forceinline__ WeightStream(const void* shared, uint32_t input_rows, uint32_t depth)
      : stage_bytes_((16 + input_rows) * kStepBytes),
        ring_(shared_address(shared) + threadIdx.x / 32 * kStages * stage_bytes_),
        row_bytes_(2 * depth) {}

  __device__ __forceinline__ uint32_t steps() const {
    return (row_bytes_ + kStepBytes - 1) / kStepBytes;
  }

  // Starts copying `step` of eight rows, `pitch` bytes apart, to rows 8·half on of the stage.
  __device__ __forceinline__ void load_weights(uint32_t stage, uint32_t step, uint32_t half,
                                               const char* rows, uint64_t pitch) const {
#pragma unroll
    for (uint32_t pair = 0; pair < 4; ++pair) {
      const uint32_t row = 2 * pair + lane_index() / 16;
      load_row(stage, step, 8 * half + row, rows + row * pitch);
    }
  }

  // Starts copying `step` of the job's inputs. `row_of(slot)` points to one.
  template <typename RowOf>
  __device__ __forceinline__ void load_inputs(uint32_t stage, uint32_t step, const Job& job,
                                              RowOf row_of) const {
    for (uint32_t index = lane_index() / 16; index < job.count; index += 2) {
      load_row(stage, step, 16 + index, row_of(job.slot(index)));
    }
  }

  // Adds the oldest stage's products, laid out as in `mma` with an input in each column. Call it
  // with kStages groups of copies committed; the stage is free afterwards.
  __device__ __forceinline__ void multiply(float (&sums)[4], uint32_t stage, const Job& job) const {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const uint32_t lane = lane_index(), input = 16 + min(lane % 8, job.count - 1);
    uint32_t weights[8][4], inputs[4][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i % 2 == 0) load_matrices(inputs[i / 2], address(stage, input, 2 * i + lane / 8));
      load_matrices(weights[i], address(stage, lane % 16, 2 * i + lane / 16));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      mma<T>(sums, weights[i], inputs[i / 2][i % 2 * 2], inputs[i / 2][i % 2 * 2 + 1]);
  }

 private:
  __device__ __forceinline__ uint32_t address(uint32_t stage, uint32_t row, uint32_t chunk) const {
    return ring_ + stage * stage_bytes_ + swizzled(row, chunk, kStepBytes);
  }

  // Half a warp copies each row.
  __device__ __forceinline__ void load_row(uint32_t stage, uint32_t step, uint32_t row,
                                           const char* source) const {
    const uint32_t chunk = lane_index() % 16, offset = step * kStepBytes + 16 * chunk;
    const bool exists = offset < row_bytes_;
    copy_async(address(stage, row, chunk), source + (exists ? offset : 0), exists ? 16 : 0);
  }

  const uint32_t stage_bytes_, ring_, row_bytes_;
};

}  // namespace moeloom
