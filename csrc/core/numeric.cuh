// Element types and fixed-order reductions, for all kernels.
#pragma once

#include "types.h"

namespace fused_wgrad {

using gpu::kWarpSize;

// Calls `body` with a value of the C++ type that `dtype` names.
template <typename Body>
__device__ auto with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  return body(gpu::BFloat16{});
}

template <typename T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  T values[kSize];
};

template <typename T>
__device__ Vector<T> unpack(uint4 bits) {
  Vector<T> vector;
  memcpy(static_cast<void*>(&vector), &bits, sizeof(bits));
  return vector;
}

template <typename T>
__device__ uint4 pack(const Vector<T>& vector) {
  uint4 bits;
  memcpy(static_cast<void*>(&bits), &vector, sizeof(bits));
  return bits;
}

// Never fused with what follows, so that every use of the product sees the same rounding.
__device__ inline float rounded_product(float a, float b) {
#ifdef FUSED_WGRAD_ROCM
#pragma clang fp contract(off)  // HIP's __fmul_rn is a plain product, which clang may fuse
  return a * b;
#else
  return __fmul_rn(a, b);
#endif
}

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Every lane gets the result.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, gpu::shuffle_xor(value, distance));
  }
  return value;
}

// Every thread gets the result. Zero must be the identity of `combine`. Call it once in a kernel.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarpSize];
  value = warp_reduce(value, combine);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  const int warps = blockDim.x / kWarpSize;
  return warp_reduce(lane_index() < warps ? of_warp[lane_index()] : T{0}, combine);
}

// Combines values[first], values[first + stride], ... below `end`, in double precision, so that the
// error does not grow with their number.
template <typename Combine>
__device__ double strided_reduce(const float* values, int64_t first, int64_t end, int stride,
                                 Combine combine) {
  constexpr int kLoadsInFlight = 16;
  double result = 0;
  for (; first < end; first += kLoadsInFlight * stride) {
    float loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = first + i * stride < end ? values[first + i * stride] : 0.0f;
    }
#pragma unroll
    for (int width = kLoadsInFlight / 2; width > 0; width /= 2) {
#pragma unroll
      for (int i = 0; i < width; ++i) loaded[i] = combine(loaded[i], loaded[i + width]);
    }
    result = combine(result, static_cast<double>(loaded[0]));
  }
  return result;
}

}  // namespace fused_wgrad
