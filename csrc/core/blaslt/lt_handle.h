// The Lt library's handles, made when first needed.
#pragma once

#include "../types.h"

namespace fused_wgrad {

// The handle for work in `context`, or null if none can be had now. Once a context has one, it
// always does.
LT(Handle_t) lt_handle(const Context& context);

}  // namespace fused_wgrad
