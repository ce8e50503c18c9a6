// The chunks of a flat buffer's segments, found from boundaries that live on the device.
//
// The buffer is cut at every multiple of the chunk size and at every boundary. A segment's first
// chunk is then its own index plus the multiples before it, which needs no prefix sum.
#pragma once

#include "tensor_table.cuh"

namespace fused_wgrad {

struct SegmentTable {
  Span flat;
  const int64_t* bounds;  // segments + 1 of them, in order and inside the buffer
  int segments;

  __device__ int64_t cell_of(int64_t element) const {
    const uint64_t bytes = element * size_of(flat.dtype);
    return bytes / kChunkBytes;
  }

  __device__ int first_chunk(int segment) const {
    return segment + cell_of(bounds[segment]) - cell_of(bounds[0]);
  }

  __device__ bool has_chunk(int chunk) const { return chunk < first_chunk(segments); }

  __device__ Chunk find(int chunk) const {
    const int segment = tensor_holding(chunk, segments, [&](int i) { return first_chunk(i); });
    const int64_t begin = bounds[segment], end = bounds[segment + 1];
    const int64_t cell = cell_of(begin) + chunk - first_chunk(segment);
    const int64_t cell_start = cell * chunk_elements(flat.dtype);
    const bool is_last = cell == cell_of(end);
    const int64_t start = begin > cell_start ? begin : cell_start;
    const int64_t stop = is_last ? end : cell_start + chunk_elements(flat.dtype);
    return {segment, start, static_cast<int>(stop - start), is_last};
  }

  __device__ Span span(const Chunk& chunk) const {
    const int64_t bytes = chunk.start * size_of(flat.dtype);
    return {static_cast<char*>(flat.data) + bytes, chunk.count, flat.dtype};
  }
};

}  // namespace fused_wgrad
