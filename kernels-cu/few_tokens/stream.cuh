// One warp streaming units of 16 weight rows past a job's inputs, through its own ring of stages.
// Each sum runs in order on the tensor cores, so it has the bits of the large GEMMs.
#pragma once

#include "../common/mma.cuh"
#include "readers.cuh"

namespace moeloom {

// A stage has a step of the 16 rows of weights, then of the inputs.
template <typename T, int kStages, typename Format>
class Ring {
  using Lines = WeightLines<Format>;
  static constexpr uint32_t kStepBytes = Lines::kStepBytes, kSlices = kStepBytes / 32;

 public:
  __device__ __forceinline__ Ring(const void* shared, uint32_t input_rows)
      : input_rows_(input_rows),
        first_(shared_address(shared) + threadIdx.x / 32 * kStages * stage_bytes()) {}

  __device__ __forceinline__ uint32_t weights(uint32_t stage) const {
    return first_ + stage * stage_bytes();
  }
  __device__ __forceinline__ uint32_t inputs(uint32_t stage) const {
    return weights(stage) + 16 * Lines::kPitch;
  }

  // Fills the ring from the two readers, and multiplies every unit.
  template <typename WeightReader, typename InputReader, typename Finish>
  __device__ __forceinline__ void run(Units units, WeightReader& weight_reader,
                                      InputReader& input_reader, Finish finish) const {
    const auto refill = [&](uint32_t stage) {
      weight_reader.load(weights(stage));
      input_reader.load(inputs(stage));
      commit_copies();
    };
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages; ++stage) refill(stage);
    multiply(units, refill, finish);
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
        uint32_t a[kSlices][4] = {}, b[kSlices / 2][4] = {};
        const auto add = [&](int i) {
          mma<T>(sums, a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
        };
        // Plain fragments all fit in registers, so their stage is refilled before the products.
        constexpr bool kIsPlain = std::is_same_v<Format, Plain>;
#pragma unroll
        for (int i = 0; i < kSlices; ++i) {
          if (i % 2 == 0)
            load_matrices(b[i / 2], inputs(stage) + swizzled(input, 2 * i + lane / 8, kStepBytes));
          load_weights(a[i], weights(stage), i);
          if (!kIsPlain) add(i);
        }
        __syncwarp();
        refill(stage);
        stage = stage + 1 == kStages ? 0 : stage + 1;
#pragma unroll
        for (int i = 0; i < kSlices && kIsPlain; ++i) add(i);
      }
      finish(unit, sums);
    }
  }

 private:
  // Sixteen columns of the weights, as the first operand of `mma`.
  __device__ __forceinline__ static void load_weights(uint32_t (&fragment)[4], uint32_t lines,
                                                      int slice) {
    const uint32_t lane = lane_index();
    if constexpr (std::is_same_v<Format, Plain>) {
      load_matrices(fragment, lines + swizzled(lane % 16, 2 * slice + lane / 16, kStepBytes));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = Format::template decode<2, Format::kBlockAlignment>(
            Lines::staged(lines, i % 2 * 8 + lane / 4), slice, i / 2 * 8 + lane % 4 * 2);
        fragment[i] = pack_pair<T>(pair[0], pair[1]);
      }
    }
  }

  __device__ __forceinline__ uint32_t stage_bytes() const {
    return 16 * Lines::kPitch + input_rows_ * kStepBytes;
  }

  const uint32_t input_rows_, first_;
};

}  // namespace moeloom
