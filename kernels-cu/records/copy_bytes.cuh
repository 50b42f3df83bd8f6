// A warp's copy between addresses of any alignment, touching no byte outside either range.
#pragma once

#include "../common/warp.cuh"

namespace moeloom {

// The 16 bytes that start `skew` bytes into `low` and continue in `high`.
__device__ __forceinline__ uint4 shifted(uint4 low, uint4 high, uint32_t skew) {
  uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = skew & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * skew); };
  return {word(0), word(1), word(2), word(3)};
}

// The middle moves as aligned 16-byte chunks, and up to 31 bytes at each end a byte for each lane.
__device__ __noinline__ void copy_bytes(char* target, const char* source, uint32_t count) {
  constexpr int kBatch = 4;
  const uint32_t lane = lane_index();
  uint32_t head = -reinterpret_cast<uint64_t>(target) % 16;
  const uint32_t skew = reinterpret_cast<uint64_t>(source + head) % 16;
  // A skewed chunk is cut from two aligned ones, which must both lie inside the source.
  if (head < skew) head += 16;
  const uint32_t reserved = head + (skew ? 16 - skew : 0);
  const uint32_t chunks = count > reserved ? (count - reserved) / 16 : 0;
  head = min(head, count);
  const uint32_t tail = head + 16 * chunks + lane;
  const char first = lane < head ? source[lane] : 0, last = tail < count ? source[tail] : 0;
  const uint4* from = reinterpret_cast<const uint4*>(source + head - skew);
#pragma unroll 1
  for (uint32_t chunk = lane; chunk < chunks; chunk += 32 * kBatch) {
    uint4 low[kBatch], high[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t index = min(chunk + 32 * i, chunks - 1);
      low[i] = from[index], high[i] = from[index + (skew != 0)];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (chunk + 32 * i < chunks) {
        reinterpret_cast<uint4*>(target + head)[chunk + 32 * i] = shifted(low[i], high[i], skew);
      }
    }
  }
  if (lane < head) target[lane] = first;
  if (tail < count) target[tail] = last;
}

}  // namespace moeloom
