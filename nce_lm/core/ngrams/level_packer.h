// Packs n-grams into the arrays of a `Trie`, as a stream, so that they need not all be in memory.
#pragma once

#include "ngrams/trie.h"

namespace NCE_ISA {

// Packs one level. Every level's packer is given all the n-grams, and none needs another's results,
// so each can have a thread of its own.
class LevelPacker {
 public:
  // If it `adds_to_prefixes`, an n-gram's count is also added to those of its prefixes, which then
  // need not be listed themselves.
  LevelPacker(i64 level, i64 order, i64 vocab_size, bool adds_to_prefixes);

  // `words` is [order, n-grams], with NONE after the end of a short n-gram. Across all the calls,
  // the n-grams must come in dictionary order.
  void add(In<i32> words, In<i64> counts);

  // Completes the arrays, and returns the number of nodes.
  i64 finish();

  // Removes and returns what has been packed of one array since the last call. The index is a
  // `LevelArray`.
  vector<i64> take_array(i64 index);

 private:
  // Where a node starts, which is also where the node before it ends.
  struct RunningTotals {
    i64 successors = 0;  // the nodes of the next level
    i64 count = 0;
  };

  void flag_differences(In<i32> row_words, i64 row, Out<u8> differs);
  void append_node(i32 word, RunningTotals start);
  void append_bounds(RunningTotals start);

  i64 level;
  i64 order;
  i64 vocab_size;
  bool adds_to_prefixes;
  vector<i32> latest_ngram;  // the last one of the previous call
  i64 num_nodes = 0;
  RunningTotals totals;
  ColumnPacker node_words;
  ColumnPacker successor_starts;
  ColumnPacker count_sums;
};

}  // namespace NCE_ISA
