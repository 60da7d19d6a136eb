// The kernel language's keywords, for compilers that run without their vendor's headers.
#pragma once

#ifdef __CUDACC_RTC__
#define WS_CONSTEXPR __device__ __forceinline__ constexpr
#else
// Clang evaluates constants as the host would, and lets both sides call a plain constexpr function.
#define WS_CONSTEXPR constexpr
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#ifdef __HIP__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define __grid_constant__
#else
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __grid_constant__ __attribute__((grid_constant))
#define __cvta_generic_to_shared(pointer) \
  reinterpret_cast<unsigned long long>((const __attribute__((address_space(3))) void*)(pointer))
#endif
#endif
