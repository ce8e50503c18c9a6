// Updates of some of a matrix's rows, which only the device knows. Strides are free.
#pragma once

#include "types.h"

namespace fused_wgrad {

// table[places[i]] += rows[order[i]]: an embedding's gradient.
struct RowSums {
  Matrix rows;
  Matrix table;           // as wide as `rows`; it overlaps neither them nor itself
  const int64_t* places;  // ascending, one for each of `rows`; those outside the table are skipped
  const int64_t* order;
  int64_t skipped_place;
};

// Each place's rows are summed in fp32, in a fixed order, and the table is rounded once.
void add_rows(const RowSums& problem, const Context& context);

// Zeroes the rows from `*first_row` on, and reads nothing else.
void zero_rows_from(const Matrix& matrix, const int32_t* first_row, const Context& context);

}  // namespace fused_wgrad
