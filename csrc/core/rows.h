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

// Up to this many, `sort_places` is quicker than a general sort, which takes a dozen launches.
constexpr int64_t kFewPlaces = 16384;

// A stable sort, in one launch: sorted[i] = places[order[i]]. `count` is from 1 to kFewPlaces.
void sort_places(const int64_t* places, int count, int64_t* sorted, int64_t* order,
                 const Context& context);

// Each place's rows are summed in fp32, in a fixed order, and the table is rounded once.
void add_rows(const RowSums& problem, const Context& context);

// Zeroes the rows from `*first_row` on, and reads nothing else.
void zero_rows_from(const Matrix& matrix, const int32_t* first_row, const Context& context);

}  // namespace fused_wgrad
