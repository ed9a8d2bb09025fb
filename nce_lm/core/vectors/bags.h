// Sums groups of a table's rows. `vectors/bags.py` says what they are for.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Adds the rows rows[starts[i]:starts[i + 1]] of the table to row i of `sums`.
//
// Both have rows of `dim` floats, with no padding. The table is given as bytes, since one that is
// mapped from fastText's file need not be aligned.
void add_bags(Out<float> sums, In<u8> table, i64 dim, In<i32> starts, In<i32> rows);

}  // namespace NCE_ISA
