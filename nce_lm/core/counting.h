// The inner loops of counting n-grams. A list of n-grams is [order, n-grams] words, with NONE after
// the end of a short one.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Those whose second words are at the places, each up to the end of its line.
vector<i32> ngrams_at(In<i32> ids, i64 end_id, i64 order, In<i64> places);

// The places in the order of the parts that their keys fall in, and where each part starts.
std::tuple<vector<i32>, vector<i64>> deal(In<i64> places, In<i64> keys, In<i64> bounds);

// In dictionary order. The counts of equal n-grams are added, or else the largest is taken.
std::tuple<vector<i32>, vector<i64>> combine(In<i32> words, In<i64> counts, i64 order, bool adds);

// The place, the length and the times of each n-gram that its line has more than once. A single
// word is listed only if it has no other times. A line over `longest_line` counts as several.
vector<i64> repeats_within_lines(In<i32> ids, i64 end_id, i64 order, In<i64> word_counts,
                                 i64 longest_line);

}  // namespace NCE_ISA
