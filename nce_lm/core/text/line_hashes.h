// Hashes lines, so that `text/repeats/exact_copies.py` can find the equal ones.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns a 64-bit hash of each line. `line_ends` has the offset just after each one.
vector<u64> hash_lines(In<u8> text, In<i64> line_ends);

}  // namespace NCE_ISA
