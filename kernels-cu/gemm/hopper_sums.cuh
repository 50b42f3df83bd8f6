// A multiplying warpgroup's registers, and the ways out of them.
#pragma once

#include "hopper_forms.cuh"

namespace moeloom {

template <typename T, typename Form>
struct WarpgroupSums {
  static constexpr int kBlocksM = Form::kM / 128;  // 64-row blocks along M

  uint32_t group;  // which of the block's two warpgroups this is
  float values[kBlocksM][Form::kMaxN / 2];

  // Leaves the tile at `staging` as a StagedTile, for the epilogue's warpgroup.
  __device__ __forceinline__ void stage(uint32_t staging, uint32_t rows) const {
    static_assert(Form::kFeaturesOnM);
#pragma unroll
    for (int n = 0; n < Form::kMaxN; n += 16) {
      if (n >= rows) break;
#pragma unroll
      for (int block = 0; block < kBlocksM; ++block) {
        write_rounded(block, n, staging + n * 2 * Form::kM, first_m(block), 0, 2 * Form::kM);
      }
    }
  }

  // Stores the tile by TMA, 64×64 at a time through two buffers. `stored` counts their uses.
  template <bool kF32>
  __device__ __forceinline__ void store_squares(const HopperParams& p, const Tile& tile,
                                                uint32_t staging, uint32_t& stored) const {
    static_assert(kBlocksM == 1);
    constexpr uint32_t kBoxes = kF32 ? 2 : 1;
    const uint32_t m = first_m(0) % 64;
    const bool leads = threadIdx.x % 128 == 0, adds = kF32 && p.output.kind == Epilogue::kAddF32;
#pragma unroll
    for (int index = 0; index < Form::kMaxN / 64; ++index) {
      if (64 * index >= Form::extent_n(p, tile)) break;
      const uint32_t buffer = staging + (2 * group + stored++ % 2) * kBoxes * kBoxBytes;
      if (leads) wait_for_store_reads<kBoxes>();
      sync_threads(1 + group, 128);
#pragma unroll
      for (int n = 0; n < 64; n += 16) {
        kF32 ? write_f32(64 * index + n, buffer, m, n)
             : write_rounded(0, 64 * index + n, buffer, m, n, 128);
      }
      fence_async_proxy();
      sync_threads(1 + group, 128);
      Box box = Form::output_box(p, tile, group, index);
#pragma unroll
      for (uint32_t i = 0; i < kBoxes; ++i, box.x += 32) {
        // Each element is added to once, so the sum is deterministic.
        if (leads)
          adds ? add_box(box, buffer + i * kBoxBytes) : store_box(box, buffer + i * kBoxBytes);
      }
    }
  }

 private:
  // The first of the 16 places along M that this warp holds in `block`.
  __device__ __forceinline__ uint32_t first_m(int block) const {
    return (group * kBlocksM + block) * 64 + threadIdx.x / 32 % 4 * 16;
  }

  // Rounds the warp's 16×16 sums from `first` along N, and writes them at (m, n) of swizzled rows.
  __device__ __forceinline__ void write_rounded(int block, int first, uint32_t rows, uint32_t m,
                                                uint32_t n, uint32_t pitch) const {
    const uint32_t lane = lane_index();
    uint32_t fragment[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] =
          pack_pair<T>(values[block][first / 2 + 2 * i], values[block][first / 2 + 2 * i + 1]);
    }
    const uint32_t offset =
        Form::kFeaturesOnM
            ? n * pitch + swizzled(lane / 16 * 8 + lane % 8, m / 8 + lane / 8 % 2, pitch)
            : m * pitch + swizzled(lane % 16, n / 8 + lane / 16, pitch);
    store_matrices<Form::kFeaturesOnM>(rows + offset, fragment);
  }

  // Like write_rounded, to two boxes of 32 features in f32.
  __device__ __forceinline__ void write_f32(int first, uint32_t boxes, uint32_t m,
                                            uint32_t n) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t own_m = m + i / 2 % 2 * 8 + lane_index() / 4,
                     own_n = n + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      const uint32_t row = Form::kFeaturesOnM ? own_n : own_m,
                     feature = Form::kFeaturesOnM ? own_m : own_n;
      const uint32_t target =
          boxes + feature / 32 * kBoxBytes + swizzled(row, feature % 32 / 4) + feature % 4 * 4;
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(target), "f"(values[0][first / 2 + i])
                   : "memory");
    }
  }
};

}  // namespace moeloom
