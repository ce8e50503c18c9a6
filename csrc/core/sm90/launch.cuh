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

// For kernels that are to share SMs, which must agree on how much of an SM's memory is shared
// memory. They never start early: the GEMM would take the place of the transfers that it waits for.
template <typename... Parameters, typename... Arguments>
void launch_to_share(void (*kernel)(Parameters...), int blocks, int threads, size_t shared_bytes,
                     const Context& context, const Arguments&... arguments) {
  GPU_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared));
  kernel<<<blocks, threads, shared_bytes, context.stream>>>(arguments...);
  GPU_CHECK(cudaGetLastError());
}

template <typename Work>
void launch_gemm(const typename Work::Parameters& parameters, int clusters,
                 const Context& context) {
  constexpr size_t kSharedBytes = sizeof(SharedOf<Work>);
  // Of an SM's 228 KB, each block takes one for the system.
  static_assert(kSharedBytes + (Work::kRunsBesideTransfers ? kGuestSharedBytes + 1024 : 0) <=
                227 * 1024);
  thread_local int prepared_device = -1;  // spares the host a driver call for each launch
  if (prepared_device != context.device) {
    GPU_CHECK(cudaFuncSetAttribute(gemm<Work>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   kSharedBytes));
    prepared_device = context.device;
  }
  const int blocks = clusters * kClusterBlocks;
  if constexpr (Work::kRunsBesideTransfers) {
    launch_to_share(gemm<Work>, blocks, kBlockThreads, kSharedBytes, context, parameters);
  } else {
    launch(gemm<Work>, blocks, kBlockThreads, kSharedBytes, context, parameters);
  }
}

}  // namespace fused_wgrad::sm90
