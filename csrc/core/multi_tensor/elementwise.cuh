// Element-wise work on several lists at once. A block takes one chunk, so that each list is read in
// long runs, and each thread starts its loads before it needs the first.
#pragma once

#include <type_traits>

#include "tensor_table.cuh"

namespace fused_wgrad {

constexpr int kElementwiseThreads = 256;
constexpr int kPackSize = kVectorBytes / sizeof(float);

// Neighbouring elements that move in as few accesses as can be.
template <typename T, int kSize>
struct Pack {
  static constexpr int kBytes = kSize * sizeof(T);
  using Wide = std::conditional_t<kBytes >= kVectorBytes, uint4, uint2>;
  using Bits = std::conditional_t<kSize == 1, T, Wide>;
  static constexpr int kAccesses = kBytes / sizeof(Bits);

  T values[kSize];

  __device__ void load(const T* address) {
    Bits bits[kAccesses];
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) bits[i] = reinterpret_cast<const Bits*>(address)[i];
    memcpy(static_cast<void*>(values), bits, kBytes);
  }

  __device__ void store(T* address) const {
    Bits bits[kAccesses];
    memcpy(static_cast<void*>(bits), values, kBytes);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) reinterpret_cast<Bits*>(address)[i] = bits[i];
  }
};

template <int kSize = kPackSize, typename... T>
__device__ bool start_packs(const T*... addresses) {
  return ((reinterpret_cast<uintptr_t>(addresses) % sizeof(typename Pack<T, kSize>::Bits) == 0) &&
          ...);
}

// Calls work.finish(work.load<size>(index), index) until `count` elements are covered: in packs if
// work.is_aligned(), and one by one for the rest. The packs end at a multiple of `kGrain`.
template <int kPacksInFlight, int kPack = kPackSize, int kGrain = kPack, typename Work>
__device__ void for_each_pack(Work&& work, int count) {
  constexpr int kStride = kElementwiseThreads * kPack;
  const int packed = work.is_aligned() ? count / kGrain * kGrain : 0;
#pragma unroll 1
  for (int first = threadIdx.x * kPack; first < packed; first += kPacksInFlight * kStride) {
    decltype(work.template load<kPack>(0)) loaded[kPacksInFlight];
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      const int index = first + i * kStride;
      loaded[i] = work.template load<kPack>(index < packed ? index : first);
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
