// A hipBLASLt handle owns device memory through which a split product's blocks signal each other,
// so each stream needs its own. Making one allocates and clears that memory, and ends the process
// if either fails, as they would on a full card or during a graph capture.
#include "lt_handle.h"

#include <map>
#include <mutex>
#include <utility>

#include "../tuning.h"

namespace fused_wgrad {
namespace {

constexpr size_t kLeastFreeBytes = size_t{128} << 20;

struct Handles {
  std::map<gpu::Stream, LT(Handle_t)> of_stream;
  LT(Handle_t) spare = nullptr;  // for a stream first seen during a capture
};

LT(Handle_t) create() {
  if constexpr (!gpu::kLtStreamsShareHandle) {
    size_t free = 0, total = 0;
    GPU_CHECK(GPU(MemGetInfo)(&free, &total));
    if (free < kLeastFreeBytes) return nullptr;
  }
  LT(Handle_t) handle = nullptr;
  return LT(Create)(&handle) == BLAS_CONST(STATUS_SUCCESS) ? handle : nullptr;
}

LT(Handle_t) handle_for_new_stream(Handles& handles, gpu::Stream stream) {
  if (is_capturing(stream)) return std::exchange(handles.spare, nullptr);
  const LT(Handle_t) handle = create();
  if (handles.spare == nullptr) handles.spare = create();
  // The memory is cleared on the default stream, which others need not wait for.
  GPU_CHECK(GPU(StreamSynchronize)(nullptr));
  return handle;
}

}  // namespace

LT(Handle_t) lt_handle(const Context& context) {
  // Never destroyed: at exit, the runtime may be gone before them.
  static auto& of_device = *new std::map<int, Handles>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Handles& handles = of_device[context.device];
  LT(Handle_t) & handle = handles.of_stream[gpu::kLtStreamsShareHandle ? nullptr : context.stream];
  if (handle == nullptr) {
    const RelaxedCapture relaxed;
    handle = gpu::kLtStreamsShareHandle ? create() : handle_for_new_stream(handles, context.stream);
  }
  return handle;
}

}  // namespace fused_wgrad
