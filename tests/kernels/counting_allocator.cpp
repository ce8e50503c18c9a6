// The simplest pluggable allocator, which counts its calls.
#include "core/gpu.h"

#pragma GCC visibility push(default)
extern "C" {

int allocations = 0;

void* allocate(size_t bytes, int, GPU(Stream_t)) {
  void* data = nullptr;
  GPU_CHECK(GPU(Malloc)(&data, bytes));
  ++allocations;
  return data;
}

void release(void* data, size_t, int, GPU(Stream_t)) { static_cast<void>(GPU(Free)(data)); }
}
#pragma GCC visibility pop
