// Hashes the character n-grams of words. `vectors/subwords.py` says what they are for.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Returns, for every n-gram of the words, its word's index and its hash. They are ordered by their
// word, then by their length, then by their position.
//
// `text` has the words end to end, each in its angle brackets, and `word_lengths` has their numbers
// of characters. The hash is 64-bit FNV-1a of the code points or, if `as_fasttext`, fastText's.
std::tuple<vector<i64>, vector<u64>> hash_ngrams(In<u8> text, In<i64> word_lengths, i64 min_length,
                                                 i64 max_length, bool as_fasttext);

}  // namespace NCE_ISA
