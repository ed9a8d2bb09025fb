// Adds up the rows of a text's words and of their character n-grams, remembering each word's sum.
#pragma once

#include <variant>

#include "classifier/dictionary.h"
#include "classifier/fasttext_speller.h"
#include "simd/matrix.h"
#include "tables/embedding_table.h"
#include "tables/product_table.h"

namespace NCE_ISA {

using InputTable = std::variant<EmbeddingTable, ProductTable>;

// A direct-mapped cache of the latest words. It changes no result, and belongs to one thread.
//
// A batch's *new words*, which the cache lacks, are spelt out together, one step at a time. So the
// memory that one word needs is loaded while the others are worked on.
class WordCache {
 public:
  using Word = FeatureReader::WeightedWord;

  // What is added up about a text's words, beside their vectors.
  struct Totals {
    Coverage coverage;
    float num_features = 0;
  };

  WordCache(const Dictionary& dictionary, const InputTable& table, i64 dim);
  WordCache(const WordCache&) = delete;
  WordCache& operator=(const WordCache&) = delete;

  // Starts to load what `add_words` will read.
  void prefetch_words(In<Word> words) const;
  // Adds the words' weighted vectors to the `dim` floats at `to`.
  void add_words(In<Word> words, float* to, Totals& totals);

 private:
  struct Entry {
    u64 hash = 0;
    Dictionary::WordFacts facts{};
  };

  i64 find_slot(u64 hash) const { return i64(hash >> 32) & (num_slots - 1); }
  void find_entries(In<Word> words);
  void spell_new_words(In<Word> words);
  void spell_new_words_as_fasttext(In<Word> words);
  template <class GetRows> void sum_new_words(GetRows get_rows);
  void keep_new_words();

  const Dictionary& dictionary;
  const InputTable& table;
  const i64 dim;
  const i64 num_slots;
  // These two have a row for each slot, and then one for each of the batch's new words.
  HugePageVector<Entry> entries;
  HugePageVector<float> sum_storage;
  View sums;

  vector<WeightedRow> word_entries;  // for each word of the batch
  vector<i32> new_words;             // their indices in the batch
  i64 num_new = 0;
  // The table's rows for new word i are rows[row_offsets[i]:row_offsets[i + 1]].
  vector<WeightedRow> rows;
  vector<i64> row_offsets;
  vector<i64> bucket_offsets;  // The same, before the buckets without rows were removed.
  FastTextSpeller fasttext_speller{dictionary};
};

}  // namespace NCE_ISA
