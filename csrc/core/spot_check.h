// Checks a few elements of a product against sums in double precision, so that a race cannot be won
// by a kernel that is fast because it is wrong.
#pragma once

#include "wgrad.h"

namespace fused_wgrad {

// Queues a kernel that sets `*is_wrong`, on the device, unless main_grad holds the bare product to
// within rounding. It notices one token missing from about a hundred thousand like ones.
void spot_check(const WgradProblem& problem, int* is_wrong, gpu::Stream stream);

}  // namespace fused_wgrad
