// Expert ids when the experts are spread over ranks. Rank r's first expert is r · experts / ranks.
#include "../common/launch.cuh"
#include "../packing/no_row.cuh"

namespace moeloom {

struct ShardingParams {
  const uint32_t* ids;
  uint32_t* output;
  uint32_t tokens, top_k, experts, ranks, rank;
};

// One thread lists a token's ranks, each once, in min(top_k, ranks) places.
__device__ __forceinline__ void list_ranks(const ShardingParams& p) {
  const uint64_t token = grid_thread_index();
  wait_for_inputs();
  if (token >= p.tokens) return;
  const uint32_t places = min(p.top_k, p.ranks);
  uint32_t* list = p.output + token * places;
  uint32_t listed = 0;
#pragma unroll 1
  for (uint32_t choice = 0; choice < p.top_k; ++choice) {
    const uint32_t id = p.ids[token * p.top_k + choice],
                   owner = ((id + 1) * p.ranks - 1) / p.experts;
    bool is_new = id < p.experts;
#pragma unroll 1
    for (uint32_t place = 0; place < listed; ++place) is_new &= list[place] != owner;
    if (is_new) list[listed++] = owner;
  }
#pragma unroll 1
  while (listed < places) list[listed++] = kNoRow;
}

// One thread turns an id into one among this rank's experts.
__device__ __forceinline__ void make_local(const ShardingParams& p) {
  const uint64_t slot = grid_thread_index();
  const uint32_t first = p.rank * p.experts / p.ranks, end = (p.rank + 1) * p.experts / p.ranks;
  wait_for_inputs();
  if (slot >= uint64_t{p.tokens} * p.top_k) return;
  const uint32_t id = p.ids[slot];
  p.output[slot] = id >= first && id < end ? id - first : kNoRow;
}

MOELOOM_KERNEL(destinations, ShardingParams, (128), list_ranks(p))
MOELOOM_KERNEL(localize, ShardingParams, (128), make_local(p))

}  // namespace moeloom
