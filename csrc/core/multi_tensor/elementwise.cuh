// Element-wise work on several lists at once. A block takes one chunk, so that each list is read in
// long runs, and each thread starts its loads before it needs the first.
#pragma once

#include <type_traits>

#include "tensor_table.cuh"

namespace fused_wgrad {

constexpr int kElementwiseThreads = 256;
constexpr int kPackSize = kVectorBytes / sizeof(float);

// Neighbouring elements that move in one access.
template <typename T, int kSize>
struct Pack {
  using Wide = std::conditional_t<sizeof(T) == sizeof(float), uint4, uint2>;
  using Bits = std::conditional_t<kSize == 1, T, Wide>;

  T values[kSize];

  __device__ void load(const T* address) {
    const Bits bits = *reinterpret_cast<const Bits*>(address);
    memcpy(static_cast<void*>(values), &bits, sizeof(values));
  }

  __device__ void store(T* address) const {
    Bits bits;
    memcpy(static_cast<void*>(&bits), values, sizeof(values));
    *reinterpret_cast<Bits*>(address) = bits;
  }
};

template <typename... T>
__device__ bool start_packs(const T*... addresses) {
  return ((reinterpret_cast<uintptr_t>(addresses) % (kPackSize * sizeof(T)) == 0) && ...);
}

// Calls work.finish(work.load<size>(index), index) until `count` elements are covered: in packs if
// work.is_aligned(), and one by one for the rest.
template <int kPacksInFlight, typename Work>
__device__ void for_each_pack(Work&& work, int count) {
  constexpr int kStride = kElementwiseThreads * kPackSize;
  const int packed = work.is_aligned() ? count / kPackSize * kPackSize : 0;
#pragma unroll 1
  for (int first = threadIdx.x * kPackSize; first < packed; first += kPacksInFlight * kStride) {
    decltype(work.template load<kPackSize>(0)) loaded[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      const int index = first + i * kStride;
      loaded[i] = work.template load<kPackSize>(index < packed ? index : first);
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + i * kStride < packed) work.finish(loaded[i], first + i * kStride);
    }
  }
#pragma unroll 1
  for (int index = packed + threadIdx.x; index < count; index += kElementwiseThreads) {
    work.finish(work.template load<1>(index), index);
  }
}

}  // namespace fused_wgrad
