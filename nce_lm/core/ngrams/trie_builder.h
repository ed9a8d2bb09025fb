// Packs n-grams into the arrays of a `Trie`, as a stream, so that they need not all be in memory.
#pragma once

#include "ngrams/trie.h"

namespace NCE_ISA {

class TrieBuilder {
 public:
  // If it `adds_to_prefixes`, an n-gram's count is also added to those of its prefixes, which then
  // need not be listed themselves.
  TrieBuilder(i64 order, i64 vocab_size, bool adds_to_prefixes);

  // `words` is [order, n-grams], with NONE after the end of a short n-gram. Across all the calls,
  // the n-grams must come in dictionary order.
  void add(In<i32> words, In<i64> counts);

  // Completes the arrays, and returns the size of each level.
  vector<i64> finish();

  // Removes and returns what has been packed of one array since the last call. The index is
  // level · ARRAYS_PER_LEVEL + a `LevelArray`.
  vector<i64> take_array(i64 index);

 private:
  struct LevelBuilder {
    i64 size = 0;
    i64 total_count = 0;
    i64 latest_word = NONE;
    ColumnPacker words;
    ColumnPacker successor_starts;
    ColumnPacker count_sums;
  };
  void append_bounds(i64 level);

  i64 order;
  i64 vocab_size;
  bool adds_to_prefixes;
  vector<LevelBuilder> levels;
  // Level 0 has every word, even those that no n-gram starts with, so it is packed at the end.
  vector<i64> unigram_successors;
  vector<i64> unigram_counts;
};

}  // namespace NCE_ISA
