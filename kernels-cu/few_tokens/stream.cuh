// One warp streaming units of 16 weight rows past a job's inputs, through its own ring of stages.
// Each sum runs in order on the tensor cores, so it has the bits of the large GEMMs.
#pragma once

#include "../common/async_copy.cuh"
#include "../common/mma.cuh"
#include "jobs.cuh"

namespace moeloom {

// The bytes of each row in a stage. A stage has the 16 rows of weights, then the inputs.
constexpr uint32_t kStepBytes = 256;

// A warp's units: `first`, then every `stride`th below `end`.
struct Units {
  uint32_t first, stride, end;
  uint32_t row_bytes;
};

// Walks kRows rows of each unit in turn, a step at a time. Eight lanes take each row, so a lane has
// one in every four. `row_of(unit, row)` points to one, or is null if there is none.
template <int kRows, typename RowOf>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(Units units, RowOf row_of) : units_(units), row_of_(row_of) {
    open();
  }

  // Starts copying the next step to the swizzled rows at `target`.
  __device__ __forceinline__ void load(uint32_t target) {
    if (units_.first >= units_.end) return;
    const uint32_t offset = done_ + lane_index() % 8 * 16;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const uint32_t chunk =
          target + swizzled(4 * i + lane_index() / 8, lane_index() % 8, kStepBytes);
#pragma unroll
      for (uint32_t line = 0; line < kStepBytes; line += 128) {
        copy_chunk_async(chunk + line, rows_[i] + offset + line, offset + line < units_.row_bytes,
                         rows_[i]);
      }
    }
    advance();
  }

 private:
  __device__ __forceinline__ void open() {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      rows_[i] =
          units_.first < units_.end ? row_of_(units_.first, 4 * i + lane_index() / 8) : nullptr;
    }
  }

  __device__ __forceinline__ void advance() {
    done_ += kStepBytes;
    if (done_ < units_.row_bytes) return;
    done_ = 0;
    units_.first += units_.stride;
    open();
  }

  Units units_;
  RowOf row_of_;
  uint32_t done_ = 0;
  const char* rows_[kRows / 4];
};

template <int kRows, typename RowOf>
__device__ __forceinline__ RowReader<kRows, RowOf> read_rows(Units units, RowOf row_of) {
  return {units, row_of};
}

template <typename T, int kStages>
class Ring {
 public:
  __device__ __forceinline__ Ring(const void* shared, uint32_t input_rows)
      : input_rows_(input_rows),
        first_(shared_address(shared) + threadIdx.x / 32 * kStages * stage_bytes()) {}

  __device__ __forceinline__ uint32_t weights(uint32_t stage) const {
    return first_ + stage * stage_bytes();
  }
  __device__ __forceinline__ uint32_t inputs(uint32_t stage) const {
    return weights(stage) + 16 * kStepBytes;
  }

  // Multiplies every unit, given a committed group of copies for each stage. `refill(stage)` must
  // commit another. `finish(unit, sums)` gets the layout of `mma`, with an input in each column.
  template <typename Refill, typename Finish>
  __device__ __forceinline__ void multiply(Units units, Refill refill, Finish finish) const {
    const uint32_t lane = lane_index(), input = min(lane % 8, input_rows_ - 1);
    uint32_t stage = 0;
#pragma unroll 1
    for (uint32_t unit = units.first; unit < units.end; unit += units.stride) {
      float sums[4] = {};
#pragma unroll 1
      for (uint32_t done = 0; done < units.row_bytes; done += kStepBytes) {
        wait_for_copies<kStages - 1>();
        __syncwarp();
        uint32_t a[8][4], b[4][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if (i % 2 == 0)
            load_matrices(b[i / 2], inputs(stage) + swizzled(input, 2 * i + lane / 8, kStepBytes));
          load_matrices(a[i], weights(stage) + swizzled(lane % 16, 2 * i + lane / 16, kStepBytes));
        }
        __syncwarp();
        refill(stage);
        stage = stage + 1 == kStages ? 0 : stage + 1;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          mma<T>(sums, a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
      }
      finish(unit, sums);
    }
  }

 private:
  __device__ __forceinline__ uint32_t stage_bytes() const {
    return (16 + input_rows_) * kStepBytes;
  }

  const uint32_t input_rows_, first_;
};

}  // namespace moeloom
