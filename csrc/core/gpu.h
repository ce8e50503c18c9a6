// The CUDA and HIP names, side by side. No other file outside sm90/ names a vendor.
//
// Most names differ only in their prefix: GPU(EventRecord) is the runtime's call, LT(Matmul) the Lt
// library's, and BLAS_CONST and LT_CONST spell the two libraries' enumerators.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#ifdef FUSED_WGRAD_ROCM
#include <hip/hip_runtime.h>
#include <hipblaslt/hipblaslt.h>
#define GPU(name) hip##name
#define GPU_TYPE(name) HIP_R_##name
#define GPU_SM_COUNT hipDeviceAttributeMultiprocessorCount
#define LT(name) hipblasLt##name
#define LT_CONST(name) HIPBLASLT_##name
#define BLAS(name) hipblas##name
#define BLAS_CONST(name) HIPBLAS_##name
#define GPU_TABLE_PARAMETER const
#else
#include <cublasLt.h>
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define GPU_TYPE(name) CUDA_R_##name
#define GPU_SM_COUNT cudaDevAttrMultiProcessorCount
#define LT(name) cublasLt##name
#define LT_CONST(name) CUBLASLT_##name
#define BLAS(name) cublas##name
#define BLAS_CONST(name) CUBLAS_##name
// Without it, a parameter indexed at run time is first copied to each thread's local memory.
#define GPU_TABLE_PARAMETER const __grid_constant__
#endif

// HIP's branch is always first, since hipify renames CUDA's compiler macro to HIP's.
#if defined(__HIPCC__)
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#elif defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#define GPU_CHECK(call) ::fused_wgrad::gpu::check(call, #call)

namespace fused_wgrad::gpu {

using Stream = GPU(Stream_t);

// FUSED_WGRAD_ROCM_RULES makes a CUDA build keep to ROCm's limits, to test the code that they need.
#if defined(FUSED_WGRAD_ROCM) || defined(FUSED_WGRAD_ROCM_RULES)
#define FUSED_WGRAD_SMALL_TABLES 1
constexpr bool kLtHeedsAlignment = false;  // hipBLASLt's heuristic cannot be told of addresses
constexpr bool kLtStreamsShareHandle = false;
#else
constexpr bool kLtHeedsAlignment = true;
constexpr bool kLtStreamsShareHandle = true;
#endif

// The most that a kernel's parameters may hold.
#if defined(FUSED_WGRAD_SMALL_TABLES) || CUDART_VERSION < 12010
constexpr size_t kMaxParameterBytes = 4096;
#else
constexpr size_t kMaxParameterBytes = 32764;
#endif

// The second argument of __launch_bounds__. HIP would read it as waves for each SIMD, not blocks.
constexpr int least_blocks_per_sm([[maybe_unused]] int blocks) {
#ifdef FUSED_WGRAD_ROCM
  return 1;
#else
  return blocks;
#endif
}

// Threads that share work by shuffles. A wavefront of 64 holds two such warps.
constexpr int kWarpSize = 32;

inline void check(GPU(Error_t) error, const char* call) {
  if (error != GPU(Success)) {
    throw std::runtime_error(std::string(call) + " failed: " + GPU(GetErrorString)(error));
  }
}

inline void check(BLAS(Status_t) status, const char* call) {
  if (status != BLAS_CONST(STATUS_SUCCESS)) {
    throw std::runtime_error(std::string(call) + " failed with status " + std::to_string(status));
  }
}

#if defined(__HIPCC__)
using BFloat16 = __hip_bfloat16;

template <typename T>
__device__ T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor(value, lane_mask, kWarpSize);
}

__device__ inline uint4 load_streaming(const uint4* address) { return *address; }
#elif defined(__CUDACC__)
using BFloat16 = __nv_bfloat16;

template <typename T>
__device__ T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(0xffffffffu, value, lane_mask);
}

// For data read once: it should not push anything else out of the cache.
__device__ inline uint4 load_streaming(const uint4* address) { return __ldcs(address); }
#endif

}  // namespace fused_wgrad::gpu
