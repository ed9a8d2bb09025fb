// What the counts would say of a batch's tokens if each alone had not been counted. So training
// text looks as new text will.
#pragma once

#include "matmul.h"
#include "trie.h"

namespace NCE_ISA {

struct Counted {
  const Trie* trie;  // if the model has counts
  In<i32> corpus;
  In<i64> floors;        // the least count that was kept, for each length of n-gram
  i64 stretch, counted;  // so many first places of each stretch were counted, or all if 0
};

class Evidence {
 public:
  Evidence(i64 window, i64 sequences) : window(window), sequences(sequences) {}
  // For the tokens at those places of the corpus, whose steps lie a `stride` apart.
  void gather(const Counted& counts, const i64* places, i64 stride);

  i64 window, sequences, tokens = window * sequences;
  // A row for each token: the gate's input, and each part's prior and its chance of the token.
  Matrix features{tokens, 3 * LINE}, presences{tokens, LINE}, chances{tokens, LINE};

 private:
  void weigh(const Counted& counts, i64 token, i64 place, const Matches* row);
  vector<i32> text;
  vector<std::pair<i64, i64>> readers;  // the token that reads each of `text`, and its place
  vector<Matches> found;
};

// As `features_of` in `ngrams/counts.py` lays them out, for [window, sequences] places.
vector<float> features_at(const Counted& counts, In<i64> places, i64 sequences);

}  // namespace NCE_ISA
