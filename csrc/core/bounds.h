// Boundaries of consecutive ranges, made safe for kernels to trust.
#pragma once

#include "types.h"

namespace fused_wgrad {

// Copies values from the host without a wait, in a way that can be captured.
void upload(const int64_t* values, int64_t count, int64_t* destination, gpu::Stream stream);

// Returns `count` int64 values on the device: each of `offsets`, clamped to lie between the one
// before it (or zero) and `limit`. Neither form waits for the GPU, and both can be captured.
Scratch bounds_from_host(const int64_t* offsets, int64_t count, int64_t limit,
                         const Context& context);
Scratch bounds_from_device(const int64_t* offsets, int64_t count, int64_t limit,
                           const Context& context);

}  // namespace fused_wgrad
