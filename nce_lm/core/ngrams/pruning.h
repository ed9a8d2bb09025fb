// Decides which n-grams a smaller or more private model can leave out.
//
// The result is a *grade* for each n-gram id. `TrieWalk` then lists those above a chosen grade.
#pragma once

#include "ngrams/trie.h"

namespace NCE_ISA {

// Grades each n-gram by Stolcke's criterion under absolute discounting, which is the log-likelihood
// that new text would lose without it. The grade rises with the logarithm of that loss. A context
// gets at least the grade of its best extension, and single words get the highest grade of all.
vector<u16> grade_ngrams(const Trie& trie);

// Sets to 0 the grade of each n-gram of several words that was counted only once, or whose last
// word has a grade of 0.
void zero_singleton_grades(const Trie& trie, Out<u16> grades);

// Finds the n-grams of up to `order` words that occur more than once within a line of `ids`.
//
// Returns [n-grams, 3]: the position of the first occurrence, the length in words, and the count in
// that line. A single word is listed only if `word_counts`, its count in the whole corpus, shows
// that no other line has it. A line of over `max_line_length` tokens counts as several lines.
vector<i64> find_repeats_within_lines(In<i32> ids, i64 end_id, i64 order, In<i64> word_counts,
                                      i64 max_line_length);

}  // namespace NCE_ISA
