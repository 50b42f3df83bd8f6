// Top-k selection by one warp. Scores are compared as order-preserving integer keys, so that
// `redux.sync` finds a maximum in one instruction without dropping a bit of the score.
#pragma once

#include <cstdint>

#include "../common/warp.cuh"

namespace moeloom {

// A warp holds up to 64 choices: lane l has choices l and l + 32.
constexpr int kChoicesPerLane = 2;

// Below the key of every float, so it marks a candidate that cannot be chosen.
constexpr uint32_t kExcludedKey = 0;
constexpr uint32_t kNanKey = 0xffffffffu;

// Larger floats get larger keys. -0 ties with 0, and every NaN gets kNanKey.
__device__ __forceinline__ uint32_t order_key(float score) {
  // Adding 0 turns -0 into 0 and any NaN into 0x7fffffff.
  const uint32_t bits = __float_as_uint(__fadd_rn(score, 0.0f));
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ float key_score(uint32_t key) {
  return __uint_as_float(key & 0x80000000u ? key ^ 0x80000000u : ~key);
}

struct Candidate {
  uint32_t key;
  uint32_t id;

  // Whether this ranks after `other`: a lower key, or the same key and a higher id.
  __device__ bool follows(Candidate other) const {
    return key < other.key || (key == other.key && id > other.id);
  }
};

// The best of the lanes' candidates, in every lane.
__device__ __forceinline__ Candidate warp_best(Candidate own) {
  const uint32_t key = __reduce_max_sync(kFullWarp, own.key);
  return {key, __reduce_min_sync(kFullWarp, own.key == key ? own.id : 0xffffffffu)};
}

// Loads every 32nd key from this lane's on. Those from `count` on are excluded.
template <int kPerLane, typename KeyOf>
__device__ __forceinline__ void load_keys(uint32_t (&keys)[kPerLane], KeyOf key_of,
                                          uint32_t count) {
  if (count == 32 * kPerLane) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = key_of(i * 32 + lane_index());
    return;
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint32_t id = i * 32 + lane_index();
    // Clamping instead of branching lets all the loads start together.
    const uint32_t key = key_of(min(id, count - 1));
    keys[i] = id < count ? key : kExcludedKey;
  }
}

// Yields candidates in rank order from keys that stay in registers: at most 32 * kPerLane.
template <int kPerLane>
class RegisterRanking {
 public:
  template <typename KeyOf>
  __device__ __forceinline__ RegisterRanking(KeyOf key_of, uint32_t count) {
    load_keys(keys_, key_of, count);
  }

  __device__ __forceinline__ Candidate next() {
    uint32_t key = keys_[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) key = max(key, keys_[i]);
    uint32_t first = kPerLane - 1;
#pragma unroll
    for (int i = kPerLane - 2; i >= 0; --i) first = keys_[i] == key ? i : first;
    const Candidate best = warp_best({key, first * 32 + lane_index()});
    const uint32_t taken = best.id - lane_index();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys_[i] = taken == i * 32 ? kExcludedKey : keys_[i];
    return best;
  }

 private:
  uint32_t keys_[kPerLane];
};

// Yields candidates in rank order, reading every key again each time. For any count.
template <typename KeyOf>
class RereadRanking {
 public:
  __device__ __forceinline__ RereadRanking(KeyOf key_of, uint32_t count)
      : key_of_(key_of), count_(count) {}

  __device__ __forceinline__ Candidate next() {
    Candidate own = {kExcludedKey, 0xffffffffu};
#pragma unroll 4
    for (uint32_t id = lane_index(); id < count_; id += 32) {
      const Candidate candidate = {key_of_(id), id};
      if (candidate.key > own.key && (!started_ || candidate.follows(last_))) own = candidate;
    }
    started_ = true;
    return last_ = warp_best(own);
  }

 private:
  KeyOf key_of_;
  uint32_t count_;
  bool started_ = false;
  Candidate last_ = {};
};

struct TopK {
  Candidate choice[kChoicesPerLane];
};

template <typename Ranking>
__device__ __forceinline__ TopK take_best(Ranking ranking, uint32_t top_k) {
  TopK top = {};
#pragma unroll 1
  for (uint32_t rank = 0; rank < top_k; ++rank) {
    const Candidate best = ranking.next();
    if (rank == lane_index()) top.choice[0] = best;
    if (rank == lane_index() + 32) top.choice[1] = best;
  }
  return top;
}

// The `top_k` best of `key_of(0..count)`, ties to the lower id. The whole warp must call it, and
// at least `top_k` keys must differ from kExcludedKey.
template <typename KeyOf>
__device__ __forceinline__ TopK select_top_k(KeyOf key_of, uint32_t count, uint32_t top_k) {
  if (count <= 64) return take_best(RegisterRanking<2>(key_of, count), top_k);
  if (count <= 128) return take_best(RegisterRanking<4>(key_of, count), top_k);
  if (count <= 256) return take_best(RegisterRanking<8>(key_of, count), top_k);
  if (count <= 512) return take_best(RegisterRanking<16>(key_of, count), top_k);
  return take_best(RereadRanking<KeyOf>(key_of, count), top_k);
}

}  // namespace moeloom
