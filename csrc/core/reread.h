// Sums of squares of only those tensors that a flag on the device asks for.
#pragma once

#include <vector>

#include "types.h"

namespace fused_wgrad {

constexpr int kRereadParts = 32;

// The tensors are fp32. Row i of `parts`, which has kRereadParts columns, adds up to the sum of
// squares of tensors[i] if wanted[i]. Otherwise it is zero, and the tensor is not read.
void reread(const std::vector<Span>& tensors, const bool* wanted, float* parts,
            const Context& context);

}  // namespace fused_wgrad
