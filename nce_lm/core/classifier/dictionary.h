// From a text to its features, and from those to weighted rows of a classifier's table.
#pragma once

#include <optional>

#include "classifier/terms.h"
#include "text/word_table.h"

namespace NCE_ISA {

constexpr Text FASTTEXT_END = "</s>";

// Finds a bucket's row. Loops keep a copy of this, which the compiler can hold in registers.
struct BucketRows {
  // Each entry covers 32 buckets. Its low half has a bit for each that has a row, and its high half
  // is the row of the first of those. It is null if every bucket has a row.
  const u64* bitmaps;
  u32 num_buckets;
  i32 first_row;

  // `bucket` may also be `num_buckets`, which has none.
  bool has_row(u32 bucket) const {
    if (bitmaps == nullptr) {
      return bucket < num_buckets;
    }
    return ((u32(bitmaps[bucket >> 5]) >> (bucket & 31)) & 1) != 0;
  }
  i32 get_row(u32 bucket) const {
    if (bitmaps == nullptr) {
      return first_row + i32(bucket);
    }
    const u64 bitmap = bitmaps[bucket >> 5];
    return i32(bitmap >> 32) + std::popcount(bitmap & ((u64{1} << (bucket & 31)) - 1));
  }
  void prefetch_bucket(u32 bucket) const {
    if (bitmaps != nullptr) {
      prefetch(&bitmaps[bucket >> 5]);
    }
  }
};

// Knows which features have rows. It is only read, so threads share it.
class Dictionary {
 public:
  struct Settings {
    i64 num_buckets;
    i64 min_ngram;    // the lengths of character n-grams
    i64 max_ngram;    // or 0 for none
    i64 word_ngrams;  // 1 for words alone, 2 for pairs too, and so on
    // In a text of more words than this, terms are weighted by their fraction of it. With 0, a
    // text is read as in stored format 6: as a set of terms, with a feature for its length.
    i64 reference_length;
  };

  // With an `alphabet`, texts are read as `classifier/features.py` says. Without one they are read
  // as fastText does, and `fasttext_words` and `fasttext_labels` have LF after each entry. The
  // `kept_buckets` rise, and their rows follow those of the vocabulary. If the dictionary
  // `keeps_all` buckets, that list is ignored.
  Dictionary(const Alphabet* alphabet, In<u8> fasttext_words, In<u8> fasttext_labels,
             In<i32> kept_buckets, bool keeps_all, const Settings& settings);

  BucketRows get_bucket_rows() const {
    const u64* bitmaps = bucket_bitmaps.empty() ? nullptr : bucket_bitmaps.data();
    return {bitmaps, u32(settings.num_buckets), i32(fasttext_words.size())};
  }
  // Replaces each bucket from `first` on by its row, or removes it if it has no row or no weight.
  // Any `boundaries` are rising offsets after `first`, which are moved with the entries.
  void replace_by_rows(vector<WeightedRow>& buckets, i64 first = 0, Out<i64> boundaries = {}) const;

  // What is learnt about a word by *spelling it out*, which is listing its character n-grams.
  struct WordFacts {
    float num_features = 0;  // what its n-grams add to the total in `FeatureReader::scale`
    float num_characters = 0;
    float known_characters = 0;  // how much of the word the model knows, in characters
    bool has_letters = false;
  };
  // Appends the buckets of the word and of its character n-grams, each with that weight. It looks
  // nothing up, and so leaves `known_characters` at 0. This is not for fastText.
  WordFacts append_buckets(u64 hash, Text spelling, float weight, vector<WeightedRow>& to) const;
  // Sets `known_characters`, given how many of the word's buckets have rows.
  void measure_known_part(u64 hash, i64 num_buckets, i64 num_found, WordFacts& facts) const;

  // Whether fastText takes the word for a label, and so for no part of the text.
  bool is_fasttext_label(Text word) const {
    if (word.starts_with(LABEL_PREFIX)) {
      return fasttext_words.find(word) == NONE;
    }
    return unprefixed_labels.size() > 0 && unprefixed_labels.find(word) != NONE;
  }

  const Alphabet* alphabet;
  Settings settings;
  i64 num_rows;
  WordTable fasttext_words;  // Their rows come first.

 private:
  WordTable unprefixed_labels;         // those of a model that was trained with another prefix
  HugePageVector<u64> bucket_bitmaps;  // as `BucketRows` has them
};

// Reads one text at a time, in batches of a few hundred features. It belongs to one thread.
class FeatureReader {
 public:
  struct WeightedWord {
    u64 hash;
    Text spelling;
    float weight;
  };

  static constexpr i64 MAX_BATCH_WORDS = 1024;

  explicit FeatureReader(const Dictionary& dictionary);
  void begin(Text new_text);
  // Fills the three members below with the next batch, or returns false if none is left.
  bool next_batch();

  vector<WeightedWord> words;  // still to be spelt out, so that a caller can cache that work
  vector<WeightedRow> rows;    // of the other features, such as pairs
  bool is_secret = false;      // whether this batch came only inside possible secrets

  // Returns the factor on the sum of the text's rows, once all the batches have been read. With n
  // for the text's weighted number of features, it is 1 / √(1 + n), or 1 / n for fastText.
  // `word_features` is the weighted sum of `num_features` over its words.
  float scale(float word_features) const;

  // Calls `visit(rows, is_secret)` for each batch, with its words spelt out. Returns the scale.
  template <class Visit> float read_all(Text whole, Visit visit) {
    float word_features = 0;
    begin(whole);
    while (next_batch()) {
      const i64 first = len(rows);
      for (const auto& [hash, spelling, weight] : words) {
        const auto facts = dictionary.append_buckets(hash, spelling, weight, rows);
        word_features += weight * facts.num_features;
      }
      dictionary.replace_by_rows(rows, first);
      visit(In<WeightedRow>(rows), is_secret);
    }
    return scale(word_features);
  }

 private:
  bool next_by_proportions();
  bool next_as_format_6();
  bool next_as_fasttext();
  void add_fasttext_word(Text word);

  const Dictionary& dictionary;
  float num_features = 0;  // weighted, and without those that spelling adds

  // The state of `next_by_proportions`.
  std::optional<TermCounter> counter;
  In<Term> unread_terms;
  vector<Term> secret_terms;

  // The state of the other two.
  Text text;
  i64 offset = 0;
  i64 num_words = 0;
  u64 previous_hash = 0;
  vector<u32> seen_terms;  // parts of their hashes, mixed with `text_salt`
  u32 text_salt = 0;
  std::string padded_text;  // for fastText: the text, </s>, and then spaces
  vector<u64> open_ngrams;  // the hashes of the word n-grams that the next word continues
};

// How much of a text a dictionary knows, from 0 to 1. Each distinct word counts by its characters
// and its weight.
class Coverage {
 public:
  void add(const Dictionary::WordFacts& word, float weight) {
    characters += weight * word.num_characters;
    known += weight * word.known_characters;
    known_with_letters += weight * word.known_characters * float(word.has_letters);
  }
  float by_all_words() const { return known / max(characters, 1e-9F); }
  // Numbers, punctuation and emoji count as unknown here.
  float by_words_with_letters() const { return known_with_letters / max(characters, 1e-9F); }

 private:
  float characters = 0;
  float known = 0;
  float known_with_letters = 0;
};

// Returns [texts, 2]: each text's coverage by words with letters, and by all words.
vector<float> measure_coverage(const Dictionary& dictionary, const Texts& texts);

}  // namespace NCE_ISA
