// Finds the lines of a corpus that are near copies of earlier text, for Python's `text/repeats`.
//
// A *shingle* is a run of a fixed number of bytes. Each line is cut into *pieces* of under 256
// bytes, and each piece has a few *anchors*: its shingles with the lowest hashes, as in MinHash. A
// hash table remembers where each anchor last occurred, which suggests where the piece was copied
// from. The piece is then compared with that text, so a common phrase alone condemns nothing.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Judges the lines of clean `text` from the offset `start` until one ends at or after `stop`.
// Returns the near copies' start and end offsets, as [lines, 2], and the offset to go on from.
//
// `slots` is the hash table, which starts as zeros and is passed to every call. `sizes` has three
// numbers of bytes: an anchor, a shingle for comparing, and the least that a near copy must share.
// A near copy also shares at least `min_copied_fraction` of its bytes. An exact copy of a whole
// line is not reported, since those have rules of their own.
std::tuple<vector<i64>, i64> find_near_copies(In<u8> text, i64 start, i64 stop, Out<u64> slots,
                                              In<i64> sizes, double min_copied_fraction);

}  // namespace NCE_ISA
