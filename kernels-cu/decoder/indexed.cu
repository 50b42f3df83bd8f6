// Rows of a table, read or written by indices that stay on the device.

#include "../common/launch.cuh"

namespace moeloom {

// Sizes and strides count units, which are the type that the kernel moves.
struct IndexedParams {
  void* table;
  uint64_t table_stride;
  void* rows;
  uint64_t rows_stride;
  const uint32_t* indices;
  uint64_t units;
  uint64_t row_units;
  uint32_t table_rows;
  uint32_t writes_table;
};

template <typename Unit>
__device__ __forceinline__ void move_unit(const IndexedParams& p, Unit missing) {
  const uint64_t row = grid_thread_index() / p.row_units;
  const uint64_t column = grid_thread_index() - row * p.row_units;
  wait_for_inputs();
  if (grid_thread_index() >= p.units) return;
  const uint32_t index = p.indices[row];
  Unit* in_table = static_cast<Unit*>(p.table) + index * p.table_stride + column;
  Unit* in_rows = static_cast<Unit*>(p.rows) + row * p.rows_stride + column;
  if (p.writes_table) {
    const Unit unit = *in_rows;
    if (index < p.table_rows) *in_table = unit;
  } else {
    *in_rows = index < p.table_rows ? *in_table : missing;
  }
}

struct IncrementParams {
  uint32_t* counters;
  uint64_t count;
};

// All ones is NaN in every floating-point type.
MOELOOM_KERNEL(move_rows_2, IndexedParams, (256), move_unit<uint16_t>(p, 0xffff))
MOELOOM_KERNEL(move_rows_16, IndexedParams, (256), move_unit(p, make_uint4(~0u, ~0u, ~0u, ~0u)))
MOELOOM_KERNEL(increment, IncrementParams, (256), wait_for_inputs();
               if (grid_thread_index() < p.count)++ p.counters[grid_thread_index()])

}  // namespace moeloom
