// Hashes the character n-grams of many words at once, as fastText does.
#pragma once

#include "simd/floats.h"
#include "text/characters.h"

namespace NCE_ISA {

// The words' characters lie end to end, each word between < and >. Every SIMD lane hashes the
// n-grams that start at one character. It belongs to one thread.
class FastTextNgrams {
 public:
  FastTextNgrams(i64 min_size, i64 max_size, i64 num_buckets);

  void clear();
  void add_word(Text word);
  // Lists the buckets of the words that have been added since `clear`, with a weight of 1 each, or
  // of 0 for an entry that is no n-gram. `ends` gets the offset after each word's last entry.
  void list_buckets(vector<WeightedRow>& buckets, Out<i64> ends) const;

 private:
  i64 min_size;
  i64 max_size;
  u32 num_buckets;

  vector<i64> word_starts{0};  // in `characters`, followed by the end of the last word
  // Each character's bytes, with the first as the lowest. A 0 follows each word.
  vector<u32> characters;
  bool are_ascii = true;
};

}  // namespace NCE_ISA
