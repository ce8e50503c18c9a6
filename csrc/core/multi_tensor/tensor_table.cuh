// How one launch covers many tensors. Each is cut into chunks, a warp takes one chunk, and a table
// passed as a kernel parameter tells the warp which. A parameter needs no copy to the device and is
// kept by a captured graph.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "../multi_tensor.h"
#include "../numeric.cuh"

namespace fused_wgrad {

constexpr int kChunkBytes = 16 * 1024;
constexpr int kVectorsInFlight = 8;  // for each lane
constexpr int kChunksPerBlock = 4;
constexpr int kChunkThreads = kChunksPerBlock * kWarpSize;

// Aiming for more, the compiler saves registers by putting off the loads.
constexpr int kChunkBlocksPerSm = gpu::least_blocks_per_sm(1024 / kChunkThreads);

constexpr int chunk_elements(DType dtype) {
  return dtype == DType::kFloat32 ? kChunkBytes / 4 : kChunkBytes / 2;
}

// An empty tensor has one chunk too, so that something writes its result.
inline int64_t chunk_count(const Span& tensor) {
  return std::max<int64_t>(1, ceil_div(tensor.numel, chunk_elements(tensor.dtype)));
}

inline unsigned blocks_for_chunks(int64_t chunks) {
  if (chunks > std::numeric_limits<int>::max() - kChunksPerBlock) {
    throw std::length_error("too many elements for one launch");
  }
  return ceil_div(chunks, kChunksPerBlock);
}

__device__ inline int this_warps_chunk() { return blockIdx.x * kChunksPerBlock + warp_index(); }

// The last of `count` tensors whose first chunk is not past `chunk`. Each look waits for memory, so
// the search starts where the tensor would be if all were alike.
template <typename FirstChunk>
__device__ int tensor_holding(int chunk, int count, FirstChunk first_chunk) {
  const int guess = min(static_cast<int>((chunk + 0.5f) / first_chunk(count) * count), count - 1);
  const bool is_earlier = chunk < first_chunk(guess), is_later = chunk >= first_chunk(guess + 1);
  int low = is_earlier ? 0 : guess + is_later;
  for (int high = is_later ? count - 1 : guess - is_earlier; low < high;) {
    const int middle = low + (high - low + 1) / 2;
    if (first_chunk(middle) <= chunk) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

struct Chunk {
  int tensor;
  int64_t start;  // in elements, from the tensor's data pointer
  int count;
  bool ends_tensor;
};

// A chunk as up to 7 elements before the first 16-byte boundary, whole vectors, and up to 7 more.
template <typename T>
struct VectorSplit {
  int head, vectors, tail_start, count;

  __device__ VectorSplit(const T* data, int elements) : count(elements) {
    const int to_boundary = -reinterpret_cast<uintptr_t>(data) % kVectorBytes / sizeof(T);
    head = to_boundary < count ? to_boundary : count;
    vectors = (count - head) / Vector<T>::kSize;
    tail_start = head + vectors * Vector<T>::kSize;
  }

  // The index of the loose element that this lane takes. It has none if that is not below `count`.
  __device__ int loose_element() const {
    return lane_index() < head ? lane_index() : tail_start + lane_index() - head;
  }
};

// Rows of `kLists` tensors of one length, as many as fit a parameter block of `kBytes`.
template <int kLists, size_t kBytes>
struct TensorTable {
  static constexpr size_t kOtherParameterBytes = 128;
  static constexpr size_t kRowBytes =
      kLists * (sizeof(void*) + sizeof(DType)) + sizeof(int) + sizeof(uint16_t);
  static constexpr size_t kCapacity = (kBytes - kOtherParameterBytes) / kRowBytes;

  int tensors;
  int chunks;
  int first_chunk[kCapacity + 1];
  void* data[kLists][kCapacity];
  uint16_t last_chunk_elements[kCapacity];
  DType dtype[kLists][kCapacity];

  __device__ bool has_chunk(int chunk) const { return chunk < chunks; }

  __device__ Chunk find(int chunk) const {
    const int tensor = tensor_holding(chunk, tensors, [&](int i) { return first_chunk[i]; });
    const int full = chunk_elements(dtype[0][tensor]);
    const bool is_last = chunk + 1 == first_chunk[tensor + 1];
    return {tensor, int64_t{chunk - first_chunk[tensor]} * full,
            is_last ? last_chunk_elements[tensor] : full, is_last};
  }

  __device__ Span span(const Chunk& chunk, int list = 0) const {
    const DType type = dtype[list][chunk.tensor];
    char* tensor = static_cast<char*>(data[list][chunk.tensor]);
    return {tensor + chunk.start * size_of(type), chunk.count, type};
  }
};

template <int kLists>
using TensorLists = std::array<const std::vector<Span>*, kLists>;

// Passes `launch` a table of the tensors from `first` on, and returns how many it held.
template <int kLists, size_t kBytes, typename Launch>
size_t launch_table(const TensorLists<kLists>& lists, size_t first, Launch& launch) {
  TensorTable<kLists, kBytes> table;
  const size_t count = std::min(table.kCapacity, lists[0]->size() - first);
  int64_t chunks = 0;
  for (size_t row = 0; row < count; ++row) {
    for (int list = 0; list < kLists; ++list) {
      table.data[list][row] = (*lists[list])[first + row].data;
      table.dtype[list][row] = (*lists[list])[first + row].dtype;
    }
    const Span& tensor = (*lists[0])[first + row];
    const int64_t own_chunks = chunk_count(tensor);
    table.first_chunk[row] = chunks;
    table.last_chunk_elements[row] = tensor.numel - (own_chunks - 1) * chunk_elements(tensor.dtype);
    chunks += own_chunks;
  }
  table.tensors = count;
  table.chunks = table.first_chunk[count] = chunks;
  launch(table, blocks_for_chunks(chunks));
  GPU_CHECK(GPU(GetLastError)());
  return count;
}

// Calls launch(table, blocks) until the lists are covered. A launch costs more the larger its
// parameters are, so short lists get small tables.
template <int kLists, typename Launch>
void for_each_table(const TensorLists<kLists>& lists, Launch launch) {
  constexpr size_t kSmall = 2048, kLarge = gpu::kMaxParameterBytes;
  constexpr size_t kMedium = std::min<size_t>(8192, kLarge);
  for (size_t done = 0; done < lists[0]->size();) {
    const size_t left = lists[0]->size() - done;
    if (left <= TensorTable<kLists, kSmall>::kCapacity) {
      done += launch_table<kLists, kSmall>(lists, done, launch);
    } else if (left <= TensorTable<kLists, kMedium>::kCapacity) {
      done += launch_table<kLists, kMedium>(lists, done, launch);
    } else {
      done += launch_table<kLists, kLarge>(lists, done, launch);
    }
  }
}

__device__ inline void raise_flag(Flag flag) {
  if (flag.data == nullptr) return;
  if (flag.is_float) {
    *static_cast<float*>(flag.data) = 1.0f;
  } else {
    *static_cast<int*>(flag.data) = 1;
  }
}

}  // namespace fused_wgrad
