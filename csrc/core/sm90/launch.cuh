// How the Hopper kernels are queued.
#pragma once

#include "../numeric.cuh"
#include "gemm.cuh"

namespace fused_wgrad::sm90 {

template <DType kType>
using ElementOf = std::conditional_t<kType == DType::kBFloat16, gpu::BFloat16, __half>;

// Lets the kernel start before the previous one ends. See wait_for_previous_kernel().
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, size_t shared_bytes,
            const Context& context, const Arguments&... arguments) {
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks),   dim3(threads), shared_bytes,
                                  context.stream, &overlap,      1};
  GPU_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <typename Work>
void launch_gemm(const typename Work::Parameters& parameters, int clusters,
                 const Context& context) {
  constexpr size_t kSharedBytes = sizeof(SharedOf<Work>);
  // Of an SM's 228 KB, each block takes one for the system.
  static_assert(kSharedBytes + (Work::kRunsBesideTransfers ? kGuestSharedBytes + 1024 : 0) <=
                227 * 1024);
  GPU_CHECK(
      cudaFuncSetAttribute(gemm<Work>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const int blocks = clusters * kClusterBlocks;
  if constexpr (Work::kRunsBesideTransfers) {
    // Started early, it would take the SMs of the transfers that it waits for.
    gemm<Work><<<blocks, kBlockThreads, kSharedBytes, context.stream>>>(parameters);
    GPU_CHECK(cudaGetLastError());
  } else {
    launch(gemm<Work>, blocks, kBlockThreads, kSharedBytes, context, parameters);
  }
}

}  // namespace fused_wgrad::sm90
