// Finds the rows of many words at once, for a model of fastText's.
#pragma once

#include "classifier/dictionary.h"
#include "simd/floats.h"

namespace NCE_ISA {

// A word's rows are its own, if it has one, and those of its character n-grams.
//
// The words' characters lie end to end, each word between < and >, and every SIMD lane hashes the
// n-grams that start at one character. It belongs to one thread.
class FastTextSpeller {
 public:
  explicit FastTextSpeller(const Dictionary& dictionary) : dictionary(dictionary) {}

  void clear();
  // A `FeatureReader` must have read the word, so that the bytes after it are readable.
  void add_word(Text word);
  // Finds the rows of the words that have been added since `clear`.
  void find_rows();
  // Returns those of the word with that index, each with a weight of 1.
  In<WeightedRow> get_rows(i64 word) const {
    return {rows.data() + first_row(word), size_t(num_rows[word])};
  }

 private:
  // Each word has room for all the rows that it could have.
  i64 first_row(i64 word) const { return word_starts[word] * max<i64>(num_sizes, 1); }
  void hash_ngrams();
  void append_ngram_rows(i64 size);

  const Dictionary& dictionary;
  const i64 min_size = max<i64>(dictionary.settings.min_ngram, 1);
  const i64 max_size = dictionary.settings.max_ngram;
  const i64 num_sizes = max<i64>(max_size - min_size + 1, 0);

  vector<HashedWord> words;
  vector<i64> word_starts{0};  // in `characters`, followed by the end of the last word
  // Each character's bytes, with the first as the lowest. A 0 follows each word.
  vector<u32> characters;
  vector<i32> owners;  // the word that each character belongs to
  bool are_ascii = true;

  // [sizes, stride]: the bucket of the n-gram that starts at each character, or else `num_buckets`.
  vector<u32> buckets;
  i64 stride = 0;

  vector<WeightedRow> rows;
  vector<i64> num_rows;  // for each word
};

}  // namespace NCE_ISA
