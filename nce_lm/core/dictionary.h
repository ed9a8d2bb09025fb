// From a text to its features, and from those to rows of a classifier's table.
#pragma once

#include "text.h"

namespace NCE_ISA {

// Ours fall into so many buckets: a quarter for words, a quarter for pairs, and half for n-grams.
constexpr i64 BUCKETS = 1 << 24;
constexpr i64 PIECE = 1024;  // bytes that are read at a time. Our longer words are cut there

// With `characters` it reads as `classifier/features.py` says, and otherwise as fastText does.
class Dictionary {
 public:
  // The `kept` buckets rise, and have rows after those of fastText's `words`, which have LF after
  // each. If it `is_whole`, every bucket has one.
  Dictionary(In<i32> characters, In<u8> words, In<i32> kept, bool is_whole, i64 buckets,
             i64 shortest, i64 longest, i64 word_ngrams);

  // One thread's room to work in. It takes a text a piece at a time.
  class Reader {
   public:
    struct Word {
      u64 hash;
      Text spelling;
    };
    explicit Reader(const Dictionary& dictionary) : dictionary(dictionary) {}
    void begin(Text text);
    bool next();  // fills `words`, and `rows` with those that are no single word's
    // Makes those the word's rows, and returns how many features it counts as.
    float rows_of(const Word& word, vector<i32>& own) const;
    float scale(float of_words) const;  // on the sum of a text's rows

    // Calls `visit` with all of the text's rows, some at a time. Returns the scale. It is for ours.
    template <class Visit> float read(Text whole, Visit visit) {
      float of_words = 0;
      for (begin(whole); next(); visit(In<i32>(spelt))) {
        visit(rows), spelt.clear();
        for (const Word& word : words) of_words += spell(word, spelt);
        spelt.resize(resolve(spelt));
      }
      return scale(of_words);
    }

    In<Word> words;
    In<i32> rows;

   private:
    void next_of_ours();
    void next_of_fasttext();
    float spell(const Word& word, vector<i32>& to) const;
    float spell_as_fasttext(Text word, vector<i32>& to) const;
    i64 resolve(Out<i32> buckets) const;

    const Dictionary& dictionary;
    Text text;
    i64 place = 0, length = 0, features = 0;
    vector<uint32_t> seen = vector<uint32_t>(1 << 13);  // hashes of terms, marked by the text
    uint32_t mark = 0;
    vector<Word> own_words = vector<Word>(PIECE + 2);
    vector<i32> buckets = vector<i32>((PIECE + 2) * (dictionary.word_ngrams + 1)), spelt;
    u64 last = 1;
    vector<u64> latest;  // the hashes that the next word continues
  };

  i64 rows;

 private:
  std::array<i64, 3> character(Text text, i64 at) const;
  In<i32> characters;
  WordTable words;
  vector<u64> cells;  // for 32 buckets: which have rows, and above that the first one's
  i64 buckets, shortest, longest, word_ngrams;
};

}  // namespace NCE_ISA
