// The descriptors through which TMA sees our matrices. Boxes are 128 bytes wide, and swizzled.
#pragma once

#include <cuda.h>

#include "../types.h"

namespace fused_wgrad::sm90 {

// A stack of `count` matrices: slab s starts `s * slab_stride` elements after `first`.
struct Slabs {
  Matrix first;
  int64_t slab_stride, count;
};

bool can_map(const Matrix& matrix);

CUtensorMap map_slabs(const Slabs& slabs, int box_rows);
CUtensorMap map_matrix(const Matrix& matrix, int box_rows);

// A 16-bit operand as overlapping windows: slab t is the `step_tokens` rows from token t on. A box
// that starts at row n - step_tokens of it holds zeros and then exactly n tokens. So a token range
// can end anywhere, and nothing past its end is read. TMA documents only strides that do not
// overlap, so this is kept for groups, which need it.
CUtensorMap map_token_windows(const Matrix& operand, int step_tokens);

}  // namespace fused_wgrad::sm90
