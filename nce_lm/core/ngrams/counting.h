// The inner loops of counting a corpus's n-grams, which `lm/ngrams/counting.py` drives.
//
// It groups the corpus's positions into *buckets* by their n-grams' first words, so that each fits
// in memory. It then sorts each bucket's n-grams and merges the equal ones.
//
// A list of n-grams is an array of [order, n-grams] words, with NONE after the end of a short one.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Returns the list of the n-grams whose *second* words are at `positions` in `ids`. The first word
// may be the line end before the line, and an n-gram stops after the line end that closes it.
vector<i32> read_ngrams(In<i32> ids, i64 end_id, i64 order, In<i64> positions);

// Returns a number for each of the same n-grams, which sorts as its first `num_words` words do.
// Those words must fit in 63 bits.
vector<i64> read_sort_keys(In<i32> ids, i64 end_id, i64 num_words, i64 bits_per_word,
                           In<i64> positions);

// Groups the positions by bucket, keeping their order within each. `keys` has a key for each
// position, and `bucket_starts` has the lowest key of each bucket, rising. A key below them
// all goes to the first. Returns the grouped positions, and the buckets' n + 1 boundaries.
std::tuple<vector<i32>, vector<i64>> group_by_bucket(In<i64> positions, In<i64> keys,
                                                     In<i64> bucket_starts);

// Returns the distinct n-grams of a list in dictionary order, and their counts. Equal n-grams get
// the sum of their counts if it `adds_counts`, and otherwise the largest.
std::tuple<vector<i32>, vector<i64>> sort_and_merge_ngrams(In<i32> words, In<i64> counts, i64 order,
                                                           bool adds_counts);

}  // namespace NCE_ISA
