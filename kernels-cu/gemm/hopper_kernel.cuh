// The persistent Hopper GEMM. Each of a block's warpgroups has one job:
//
//   0     feeds the block: one warp draws tiles, one drives TMA, and two gather rows by cp.async
//   1, 2  multiply, and leave each finished tile in shared memory
//   3     runs the epilogue from there, while the next tile is multiplied
//
// Forms that only store their product have no warpgroup 3, and leave that to TMA.
#pragma once

#include "../common/launch.cuh"
#include "hopper_sums.cuh"

namespace moeloom {

extern __shared__ __align__(1024) char dynamic_shared[];

constexpr uint32_t kMaxStages = 12;

// Follows the stages and the staging area in shared memory.
struct HopperControl {
  // Every tile takes a stage, so no reader is more than kMaxStages + 4 tiles behind the newest,
  // and the queue needs no barriers to free its slots.
  static constexpr uint32_t kQueue = 32;
  Tile tiles[kQueue];
  uint64_t announced[kQueue];
  uint64_t filled[kMaxStages];
  uint64_t drained[kMaxStages];
  uint64_t tile_wanted, staged, staging_free;
  float row_weights[256];
};
static_assert(sizeof(HopperControl) <= 3072, "the launcher reserves this much");

template <typename T, typename Form>
class HopperBlock {
 public:
  __device__ __forceinline__ HopperBlock(const HopperParams& p, char* shared)
      : p_(p),
        stages_(shared_address(shared)),
        control_(*reinterpret_cast<HopperControl*>(shared + p.stages * p.stage_bytes +
                                                   p.staging_bytes)) {}

  __device__ __forceinline__ void run() {
    const uint32_t warp = uniform(threadIdx.x / 32);
    if (warp == 0) init_barriers();
    if (threadIdx.x == 32) {
      if (!Form::kIsGradient || !p_.row_tokens) prefetch_map(p_.m_maps[0]);
      if (Form::kIsGradient || !p_.row_tokens) prefetch_map(p_.n_map);
    }
    __syncthreads();
    if (p_.paired) sync_cluster();
    wait_for_inputs();
    if (warp < 4) {
      shrink_registers<Form::kHasEpilogue ? 56 : 88>();
      if (warp == 0) {
        if (rank() == 0) draw_tiles();
      } else if (warp == 1) {
        p_.paired ? load_boxes<true>() : load_boxes<false>();
      } else if (p_.row_tokens) {
        gather_rows();
      }
    } else if (!Form::kHasEpilogue || warp < 12) {
      grow_registers<Form::kHasEpilogue ? 176 : 208>();
      multiply_tiles(warp / 4 - 1);
    } else if constexpr (Form::kHasEpilogue) {
      shrink_registers<104>();
      finish_tiles();
    }
    // A block's shared memory must outlive its partner's copies and arrivals.
    if (p_.paired) sync_cluster();
  }

 private:
  static constexpr uint32_t kLookahead = 3;  // steps that cover the time to draw a tile
  using Sums = WarpgroupSums<T, Form>;
  static constexpr int kBlocksM = Sums::kBlocksM;

  // Lane 0's value. The compiler can then keep it in the uniform registers that TMA and wgmma use.
  __device__ __forceinline__ static uint32_t uniform(uint32_t value) {
    return __shfl_sync(kFullWarp, value, 0);
  }

  __device__ __forceinline__ static Barrier barrier(uint64_t& word) {
    return {shared_address(&word)};
  }
  __device__ __forceinline__ uint32_t rank() const { return p_.paired ? blockIdx.x % 2 : 0; }
  __device__ __forceinline__ uint32_t stage(uint32_t slot) const {
    return stages_ + slot * p_.stage_bytes;
  }
  __device__ __forceinline__ uint32_t staging() const { return stage(p_.stages); }

  __device__ __forceinline__ void init_barriers() {
    const uint32_t lane = threadIdx.x;
    barrier(control_.announced[lane]).init(2);
    if (lane < kMaxStages) {
      barrier(control_.filled[lane]).init(1 + (p_.row_tokens ? kGatherThreads : 0));
      barrier(control_.drained[lane]).init(p_.paired ? 16 : 8);
    }
    if (lane == 0) {
      barrier(control_.tile_wanted).init(1);
      barrier(control_.staged).init(256);
      barrier(control_.staging_free).init(128);
    }
    fence_async_proxy();
  }

  // Tiles are drawn from a counter, each as late as it can be. Tiles that share an operand then run
  // at the same time and find it in L2, however uneven the groups are.
  __device__ __forceinline__ void draw_tiles() {
    const uint32_t teams = gridDim.x >> p_.paired;
    const bool leads = threadIdx.x == 0;
    TileWalker walker(p_.tiling);
    uint32_t index = blockIdx.x >> p_.paired;
    for (uint32_t drawn = 0;; ++drawn) {
      const Tile tile = walker.find(index);
      if (leads && drawn && tile.exists) await_wave(index, teams);
      if (leads) announce(tile, drawn % HopperControl::kQueue);
      if (!tile.exists) break;
      barrier(control_.tile_wanted).wait(drawn & 1);
      if (leads) index = teams + atomicAdd(&p_.counters[0], 1);
      index = uniform(index);
    }
    if (leads && atomicInc(&p_.counters[1], teams - 1) == teams - 1) p_.counters[0] = 0;
  }

  // Long tiles drift so far apart that L2 loses what they share, so they start in waves. The wait
  // only helps speed, and ends after `wave_patience` cycles whatever the other teams do.
  __device__ __forceinline__ void await_wave(uint32_t index, uint32_t teams) const {
    const volatile uint32_t& draws = p_.counters[0];
    for (const uint32_t start = clock(); uint32_t(clock()) - start < p_.wave_patience;) {
      if (draws >= index / teams * teams) return;
      __nanosleep(100);
    }
  }

  __device__ __forceinline__ void announce(const Tile& tile, uint32_t slot) {
    const Barrier announced = barrier(control_.announced[slot]);
    const uint4 halves[2] = {{tile.group, tile.row, tile.rows, tile.feature},
                             {tile.group_first, tile.group_rows, tile.exists, 0}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t target = shared_address(&control_.tiles[slot]) + 16 * half;
      if (p_.paired) send_to_block(1, target, halves[half], announced);
      store_shared_chunk(target, halves[half]);
      announced.arrive();
    }
  }

  // This block's share of the tile that was drawn `drawn`th.
  __device__ __forceinline__ Tile await_tile(uint32_t drawn) const {
    const uint32_t slot = drawn % HopperControl::kQueue;
    barrier(control_.announced[slot]).wait(drawn / HopperControl::kQueue & 1);
    return Form::share(p_, control_.tiles[slot], rank());
  }

  template <bool kPaired>
  __device__ __forceinline__ void load_boxes() {
    RingCursor ring;
    for (uint32_t drawn = 0;; ++drawn) {
      Tile tile = await_tile(drawn);
      for (uint32_t* field : {&tile.group, &tile.row, &tile.rows, &tile.feature, &tile.group_first,
                              &tile.group_rows, &tile.exists})
        *field = uniform(*field);
      if (!tile.exists) return;
      const uint32_t steps = Form::steps(p_, tile);
      uint32_t until_wanted = steps - min(steps, kLookahead);
      Form::template load_tile<kPaired>(p_, tile, rank(), [&] {
        __syncwarp();
        if (until_wanted-- == 0 && rank() == 0 && elect_lane())
          barrier(control_.tile_wanted).arrive();
        const StageLoader<kPaired> loader = {stage(ring.slot), barrier(control_.filled[ring.slot])};
        barrier(control_.drained[ring.slot]).wait(ring.parity ^ 1);
        ring.advance(p_.stages);
        return loader;
      });
      __syncwarp();
    }
  }

  __device__ __forceinline__ void gather_rows() {
    RingCursor ring;
    for (uint32_t drawn = 0;; ++drawn) {
      const Tile tile = await_tile(drawn);
      if (!tile.exists) break;
      typename Form::Gather gather(p_, tile, threadIdx.x % kGatherThreads);
      const uint32_t steps = Form::steps(p_, tile);
      for (uint32_t step = 0; step < steps; ++step, ring.advance(p_.stages)) {
        gather.prepare(p_, step);
        barrier(control_.drained[ring.slot]).wait(ring.parity ^ 1);
        gather.copy(stage(ring.slot));
        barrier(control_.filled[ring.slot]).arrive_after_copies();
      }
    }
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ __forceinline__ void multiply_tiles(uint32_t group) {
    RingCursor ring;
    uint32_t stored = 0;
    for (uint32_t drawn = 0;; ++drawn) {
      Tile tile = await_tile(drawn);
      if (!tile.exists) break;
      Sums sums;
      sums.group = group;
      multiply_in_range<0, Form::kMaxN / Form::kStepN>(sums, tile, ring);
      // Read again, to spare the registers meanwhile.
      tile = await_tile(drawn);
      if constexpr (Form::kHasEpilogue) {
        barrier(control_.staging_free).wait((drawn & 1) ^ 1);
        sums.stage(staging(), tile.rows);
        barrier(control_.staged).arrive();
      } else if (p_.output.kind == Epilogue::kStore) {
        sums.template store_squares<false>(p_, tile, staging(), stored);
      } else {
        sums.template store_squares<true>(p_, tile, staging(), stored);
      }
    }
    if (!Form::kHasEpilogue) wait_for_store_reads<0>();
  }

  // Bisects for the narrowest instruction that covers the tile. Option i has N = i · kStepN.
  template <int kLow, int kHigh>
  __device__ __forceinline__ void multiply_in_range(Sums& sums, const Tile& tile,
                                                    RingCursor& ring) {
    constexpr auto width = [](int option) { return option ? option * Form::kStepN : Form::kMinN; };
    constexpr int kMiddle = (kLow + kHigh) / 2;
    if constexpr (width(kLow) == width(kHigh)) {
      multiply<width(kLow)>(sums, Form::steps(p_, tile), Form::last_slices(p_, tile), ring);
    } else if (Form::extent_n(p_, tile) <= width(kMiddle)) {
      multiply_in_range<kLow, kMiddle>(sums, tile, ring);
    } else {
      multiply_in_range<kMiddle + 1, kHigh>(sums, tile, ring);
    }
  }

  template <int kN>
  __device__ __forceinline__ void multiply_slice(Sums& sums, uint64_t a, uint64_t b, uint32_t slice,
                                                 bool accumulate) {
#pragma unroll
    for (int block = 0; block < kBlocksM; ++block) {
      wgmma<T, kN, Form::kA, Form::kB>(
          sums.values[block], a + ((block * kBoxBytes + slice * kSliceBytes<Form::kA>) >> 4),
          b + (slice * kSliceBytes<Form::kB> >> 4), accumulate);
    }
  }

  // The main loop. The sum runs in order, so a row's bits do not depend on its tile.
  template <int kN>
  __device__ __forceinline__ void multiply(Sums& sums, uint32_t steps, uint32_t last_slices,
                                           RingCursor& ring) {
    uint32_t previous = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      const uint64_t a = operand_descriptor(stage(ring.slot) + sums.group * kBlocksM * kBoxBytes);
      const uint64_t b = operand_descriptor(stage(ring.slot) + Form::kM * 128);
      barrier(control_.filled[ring.slot]).wait(ring.parity);
      if (Form::kIsGradient && step + 1 == steps) {
#pragma unroll 1
        for (uint32_t slice = 0; slice < last_slices; ++slice) {
          begin_wgmma();
          multiply_slice<kN>(sums, a, b, slice, step || slice);
          commit_wgmma();
        }
      } else {
        begin_wgmma();
#pragma unroll
        for (uint32_t slice = 0; slice < 4; ++slice)
          multiply_slice<kN>(sums, a, b, slice, step || slice);
        commit_wgmma();
      }
      // Keeping a step in flight closes the gaps between steps, but holds a stage for longer.
      if (p_.releases_early) {
        wait_for_wgmma<0>();
        release(ring.slot);
      } else if (step) {
        wait_for_wgmma<1>();
        release(previous);
      }
      previous = ring.slot;
      ring.advance(p_.stages);
    }
    wait_for_wgmma<0>();
#pragma unroll
    for (int block = 0; block < kBlocksM; ++block) pin_registers<kN / 2>(sums.values[block]);
    if (!p_.releases_early) release(previous);
  }

  __device__ __forceinline__ void release(uint32_t slot) const {
    const uint32_t own = shared_address(control_.drained);
    const Barrier drained = {(p_.paired ? in_block(own, lane_index() % 2) : own) + 8 * slot};
    drained.arrive_in_cluster(lane_index() <= p_.paired);
  }

  __device__ __forceinline__ void finish_tiles() {
    const Epilogue kind = p_.output.kind;
    for (uint32_t drawn = 0;; ++drawn) {
      const Tile tile = await_tile(drawn);
      if (!tile.exists) return;
      const StagedTile<T, Form::kM, 128, true> staged = {p_.output, p_.tiling, tile, staging(),
                                                         threadIdx.x % 128};
      if (kind == Epilogue::kSwiGluBackward) {
        sync_threads(1, 128);
        staged.fetch_row_weights(control_.row_weights);
        sync_threads(1, 128);
      }
      barrier(control_.staged).wait(drawn & 1);
      if (tile.rows && tile.feature < p_.tiling.features) {
        if (kind == Epilogue::kStore) {
          staged.store();
        } else if (kind == Epilogue::kSwiGlu) {
          staged.swiglu_forward();
        } else {
          staged.swiglu_backward(control_.row_weights);
        }
      }
      barrier(control_.staging_free).arrive();
    }
  }

  const HopperParams& p_;
  const uint32_t stages_;
  HopperControl& control_;
};

#define MOELOOM_HOPPER_KERNEL(name, T, ...)                                      \
  MOELOOM_KERNEL(name, HopperParams, (__VA_ARGS__::kHasEpilogue ? 512 : 384, 1), \
                 HopperBlock<T, __VA_ARGS__>(p, dynamic_shared).run())

#define MOELOOM_HOPPER_PROJECTIONS(T, features, rows)                    \
  MOELOOM_HOPPER_KERNEL(project_##features##x##rows##_##T, T,            \
                        ProjectionForm<features, rows, Major::kDepth>)   \
  MOELOOM_HOPPER_KERNEL(project_transposed_##features##x##rows##_##T, T, \
                        ProjectionForm<features, rows, Major::kExtent>)

#define MOELOOM_HOPPER_KERNELS(T)                                  \
  MOELOOM_HOPPER_PROJECTIONS(T, 128, 144)                          \
  MOELOOM_HOPPER_PROJECTIONS(T, 128, 256)                          \
  MOELOOM_HOPPER_PROJECTIONS(T, 256, 144)                          \
  MOELOOM_HOPPER_KERNEL(gradient_left_##T, T, GradientForm<false>) \
  MOELOOM_HOPPER_KERNEL(gradient_right_##T, T, GradientForm<true>)

}  // namespace moeloom
