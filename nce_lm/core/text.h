// Loops over the bytes of clean text: single spaces between words, and LF after every line.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>

#include "common.h"

namespace NCE_ISA {

using Text = std::string_view;
inline Text text_of(In<u8> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// The first character and its size. A byte that is not UTF-8 stands for NUL.
inline std::pair<i64, i64> decoded(Text text) {
  static constexpr std::array<i64, 5> LEAST{0, 0x80, 0x80, 0x800, 0x10000};
  const i64 size = std::countl_one(u8(text[0]));
  if (size > min<i64>(len(text), 4)) return {0, 1};
  i64 code = text[0] & 0x7F >> size, marks = 0;
  for (i64 at = 1; at < size; ++at)
    code = code << 6 | (text[at] & 0x3F), marks |= u8(text[at]) ^ 0x80;
  const bool is_valid =
      marks < 0x40 && code >= LEAST[size] && code < 0x110000 && code >> 11 != 0x1B;
  return {is_valid ? code : 0, is_valid && size ? size : 1};
}

// Seven bits for each character. Python knows Unicode, so it is asked, for a block at a time.
class Characters {
 public:
  using Classify = std::function<vector<u8>(i64 first, i64 end)>;
  explicit Characters(Classify classify) : classify(std::move(classify)) {}
  u8 operator[](i64 code) const {
    const u8 kind = (*known)[code].load(std::memory_order_relaxed);
    return (kind ? kind : ask(code)) ^ IS_KNOWN;
  }

 private:
  static constexpr u8 IS_KNOWN = 0x80;
  u8 ask(i64 code) const;
  Classify classify;
  using Kinds = std::array<std::atomic<u8>, 0x110000>;
  std::unique_ptr<Kinds> known = std::make_unique<Kinds>();
};

// The numbers of the lines that cleaning might change. A character's kind is 2 if it might, and 1
// if it might after another such.
vector<i64> doubtful_lines(In<u8> text, const Characters& characters);

// Distinct words, numbered in the order that they were added.
class WordTable {
 public:
  i64 size() const { return len(starts) - 1; }
  i64 byte_count() const { return starts.back(); }
  Text operator[](i64 number) const {
    return text_of(spellings).substr(starts[number], starts[number + 1] - starts[number] - 1);
  }
  i64 find(Text word) const;  // or NONE
  i64 add(Text word);         // unless it is there
  // Each word's number. A line's end is the word "\n". Unknown words are added.
  vector<i32> intern(In<u8> text);
  vector<u8> words_from(i64 number) const;  // each with a space after it

  struct Word {
    const u8* start;  // with a byte before it and eight from it that can be read
    i64 size;
    u64 hash;
    operator Text() const { return text_of({start, size_t(size)}); }
  };
  i64 find(const Word& word) const;
  i64 insert(const Word& word);
  // Hands over a few hundred words at a time, so that their waits for memory overlap.
  void for_words(In<u8> text, const std::function<void(In<Word>)>& visit) const;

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
  i64 id_of(Text word) const;  // or NONE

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
