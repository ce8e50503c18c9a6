// Multiplies many tensors by one number. Each warp takes one chunk.
#include "../multi_tensor.h"
#include "tensor_table.cuh"

namespace fused_wgrad {
namespace {

// Both return whether all that this lane read was finite.
template <typename From, typename To>
__device__ bool scale_elements(const From* source, To* destination, int count, float factor) {
  bool finite = true;
  for (int first = lane_index(); first < count; first += kVectorsInFlight * kWarpSize) {
    float loaded[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int index = first + i * kWarpSize;
      loaded[i] = index < count ? static_cast<float>(source[index]) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int index = first + i * kWarpSize;
      finite &= isfinite(loaded[i]);
      if (index < count) destination[index] = static_cast<To>(loaded[i] * factor);
    }
  }
  return finite;
}

// The two pointers must be equally far from a 16-byte boundary.
template <typename T>
__device__ bool scale_vectors(const T* source, T* destination, int count, float factor) {
  bool finite = true;
  const auto scaled = [&](T x) {
    finite &= isfinite(static_cast<float>(x));
    return static_cast<T>(static_cast<float>(x) * factor);
  };
  const VectorSplit<T> split(source, count);
  const int loose = split.loose_element();
  if (loose < count) destination[loose] = scaled(source[loose]);

  const uint4* from = reinterpret_cast<const uint4*>(source + split.head);
  uint4* to = reinterpret_cast<uint4*>(destination + split.head);
#pragma unroll 1
  for (int first = lane_index(); first < split.vectors; first += kVectorsInFlight * kWarpSize) {
    uint4 loaded[kVectorsInFlight];
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int index = first + i * kWarpSize;
      loaded[i] = index < split.vectors ? from[index] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      Vector<T> vector = unpack<T>(loaded[i]);
      for (T& x : vector.values) x = scaled(x);
      if (first + i * kWarpSize < split.vectors) to[first + i * kWarpSize] = pack(vector);
    }
  }
  return finite;
}

template <typename Table>
__global__ __launch_bounds__(kChunkThreads,
                             kChunkBlocksPerSm) void scale_chunks(GPU_TABLE_PARAMETER Table table,
                                                                  float factor, Flag found_inf) {
  if (!table.has_chunk(this_warps_chunk())) return;
  const Chunk chunk = table.find(this_warps_chunk());
  const Span source = table.span(chunk, 0), destination = table.span(chunk, 1);
  const uintptr_t distance =
      reinterpret_cast<uintptr_t>(source.data) - reinterpret_cast<uintptr_t>(destination.data);
  const bool finite = with_type(source.dtype, [&](auto from_element) {
    using From = decltype(from_element);
    const From* from = static_cast<const From*>(source.data);
    if (source.dtype == destination.dtype && distance % kVectorBytes == 0) {
      return scale_vectors(from, static_cast<From*>(destination.data), chunk.count, factor);
    }
    return with_type(destination.dtype, [&](auto to_element) {
      using To = decltype(to_element);
      return scale_elements(from, static_cast<To*>(destination.data), chunk.count, factor);
    });
  });
  if (!finite) raise_flag(found_inf);
}

template <typename Table>
__global__ __launch_bounds__(kChunkThreads,
                             kChunkBlocksPerSm) void clip_chunks(GPU_TABLE_PARAMETER Table table,
                                                                 const float* norm,
                                                                 float max_norm) {
  // A NaN norm fails this test and spreads to the gradients, as in torch.
  const float factor = max_norm / (*norm + 1e-6f);
  if (factor >= 1.0f || !table.has_chunk(this_warps_chunk())) return;
  const Chunk chunk = table.find(this_warps_chunk());
  const Span span = table.span(chunk);
  with_type(span.dtype, [&](auto element) {
    auto* data = static_cast<decltype(element)*>(span.data);
    scale_vectors(data, data, chunk.count, factor);
  });
}

}  // namespace

void scale(const std::vector<Span>& sources, const std::vector<Span>& destinations, float factor,
           Flag found_inf, const Context& context) {
  for_each_table<2>({&sources, &destinations}, [&](const auto& table, unsigned blocks) {
    scale_chunks<<<blocks, kChunkThreads, 0, context.stream>>>(table, factor, found_inf);
  });
}

void clip(const std::vector<Span>& tensors, const float* norm, float max_norm,
          const Context& context) {
  for_each_table<1>({&tensors}, [&](const auto& table, unsigned blocks) {
    clip_chunks<<<blocks, kChunkThreads, 0, context.stream>>>(table, norm, max_norm);
  });
}

}  // namespace fused_wgrad
