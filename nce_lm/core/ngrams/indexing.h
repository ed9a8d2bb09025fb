// Searches the n-grams of a back-off model, which `NgramIndex` in lm/ngrams/indexing.py numbers.
#pragma once

#include "common.h"

namespace NCE_ISA {

// A level's n-grams are given in dictionary order, by `level_contexts` and `level_words`: the index
// of each one's context, which is below `num_contexts`, and its last word.
//
// Returns the index in the level of each of `contexts` followed by its entry of `words`, or NONE if
// the level lacks that n-gram. A context or a word may itself be NONE.
vector<i32> find_extensions(In<i32> level_contexts, In<i32> level_words, i64 num_contexts,
                            In<i32> contexts, In<i32> words);

}  // namespace NCE_ISA
