// Kernel entry points and dependent launch.
#pragma once

#include <cstdint>

namespace moeloom {

// From sm_90 on, a kernel may start while its predecessor still runs. This waits until the
// predecessor's writes are visible. Call it before any access to global memory, and in at least
// one thread that runs to the end of the kernel.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start. Call it only after wait_for_predecessor: a kernel that has started
// can then rely on the work before its predecessor being complete.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// How most kernels begin.
__device__ __forceinline__ void wait_for_inputs() {
  wait_for_predecessor();
  release_successor();
}

__device__ __forceinline__ uint64_t grid_thread_index() {
  return static_cast<uint64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

}  // namespace moeloom

#define MOELOOM_BOUNDS(...) __launch_bounds__(__VA_ARGS__)

// Defines the kernel `name`, which runs the statement that follows the bounds with argument `p`.
// `bounds` is the parenthesised argument list of __launch_bounds__.
#define MOELOOM_KERNEL(name, Params, bounds, ...)                                           \
  extern "C" __global__ void MOELOOM_BOUNDS bounds name(const __grid_constant__ Params p) { \
    __VA_ARGS__;                                                                            \
  }

// Defines name_f16 and name_bf16, which call name<T>(p). The launch bounds come last.
#define MOELOOM_HALF_KERNELS(name, Params, ...)                            \
  MOELOOM_KERNEL(name##_f16, Params, (__VA_ARGS__), name<moeloom::f16>(p)) \
  MOELOOM_KERNEL(name##_bf16, Params, (__VA_ARGS__), name<moeloom::bf16>(p))

// Like MOELOOM_HALF_KERNELS, with name_f32 too.
#define MOELOOM_FLOAT_KERNELS(name, Params, ...)                    \
  MOELOOM_KERNEL(name##_f32, Params, (__VA_ARGS__), name<float>(p)) \
  MOELOOM_HALF_KERNELS(name, Params, __VA_ARGS__)
