// Finds where lines end, several times as fast as numpy's `flatnonzero` does.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns the offset just after each line feed.
vector<i64> find_line_ends(In<u8> text);

// Returns the position just after each `end_id`.
vector<i64> find_line_ends_in_ids(In<i32> ids, i32 end_id);

}  // namespace NCE_ISA
