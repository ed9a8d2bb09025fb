// Loops over the bytes of clean text: single spaces between words, and LF after every line.
#pragma once

#include <string>
#include <string_view>
#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Distinct words, numbered in the order that they were added.
class WordTable {
 public:
  i64 size() const { return len(starts) - 1; }
  i64 byte_count() const { return starts.back(); }
  i64 add(std::string_view word);
  // Each word's number. A line's end is the word "\n". Unknown words are added.
  vector<i32> intern(In<u8> text);
  vector<u8> words_from(i64 number) const;  // each with a space after it

 protected:
  struct Word {
    const u8* start;  // with eight bytes that can be read
    i64 size;
    u64 hash;
  };
  i64 find(const Word& word) const;
  i64 insert(const Word& word);
  template <class Number> vector<i32> numbered(In<u8> text, Number number) const;

 private:
  struct Slot {
    uint32_t start, number;  // of the spelling; plus one
  };
  vector<Slot> slots = vector<Slot>(64);
  vector<i64> starts{0};
  vector<u8> spellings = vector<u8>(8);
};

// A model's words, as the whitespace tokenizer finds them. `corpus/spelling.py` explains the ids of
// unknown words, and makes `rows` and `log_probs`.
class Lexicon : WordTable {
 public:
  // Each line of the table has a word and a tab, and `ids` has its id, or NONE to pass over it.
  Lexicon(In<u8> table, In<i32> ids, i64 end_id, In<i32> rows, In<float> log_probs);
  vector<i32> ids_of(In<u8> text) const;

 private:
  vector<i32> ids;
  In<i32> rows;
  In<float> log_probs;
};

// For each record: whether at most a third of its bytes start a run of 32 that is new in it. The
// runs are shorter in a short record. A refrain or a table's frame stays far above that.
vector<u8> repeat_themselves(In<u8> text, In<i64> sizes);

// Where each near copy starts and ends, among the lines from `start` to about `stop`; and where it
// stopped. `slots` remembers the text so far. `corpus/repeats.py` explains the rest.
std::tuple<vector<i64>, i64> near_copies(In<u8> text, i64 start, i64 stop, Out<u64> slots,
                                         In<i64> lengths, double copied_share);

// The lines of an ARPA file, for [length, n-grams] words. A back-off weight of NaN is left out.
vector<u8> arpa_rows(In<i32> ngrams, In<double> log_probs, In<double> weights, In<u8> spellings,
                     In<i64> starts);

}  // namespace NCE_ISA
