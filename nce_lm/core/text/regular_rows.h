// Takes one column out of the usual rows of CSV or TSV. `io/regular_rows.py` says which are usual.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Returns each line's cell in that column, unquoted and followed by a line feed, and the offset
// just after each of those. It stops before the first line that is not a regular row.
std::tuple<vector<u8>, vector<i64>> read_regular_rows(In<u8> lines, u8 delimiter, i64 column,
                                                      i64 num_columns);

}  // namespace NCE_ISA
