// Entry points of kernels that move whole vectors where their operands are aligned.
#pragma once

#include "element.cuh"
#include "launch.cuh"

#define MOELOOM_VECTOR_PAIR(name, suffix, T, Params, threads)                             \
  MOELOOM_KERNEL(name##_aligned_##suffix, Params, (threads), name<T, kVectorWidth<T>>(p)) \
  MOELOOM_KERNEL(name##_unaligned_##suffix, Params, (threads), name<T, 1>(p))

// Defines name_aligned_* and name_unaligned_*, which call name<T, N>(p) with 16 bytes or N = 1.
#define MOELOOM_VECTOR_KERNELS(name, Params, threads)    \
  MOELOOM_VECTOR_PAIR(name, f32, float, Params, threads) \
  MOELOOM_VECTOR_PAIR(name, f16, f16, Params, threads)   \
  MOELOOM_VECTOR_PAIR(name, bf16, bf16, Params, threads)
