// Turns clean text into a model's word ids, for the tokenizer that splits at spaces.
#pragma once

#include "text/word_table.h"

namespace NCE_ISA {

// It is only read, so threads share it.
//
// An unknown word gets a negative id, whose bits are the float32 log-probability of its spelling
// under a model of each byte given the two before it. `text/spelling.py` fits that model.
class WordEncoder {
 public:
  // Each line of `vocabulary` starts with a word and a tab. `ids` has the id of each line's word,
  // or NONE to leave it out. Line number `end_id` must be left out, and a line end takes its place.
  // `spelling_log_probs` is [rows, 256], and `spelling_rows` gives the row for each of the 65,536
  // pairs of preceding bytes.
  WordEncoder(In<u8> vocabulary, In<i32> ids, i64 end_id, In<i32> spelling_rows,
              In<float> spelling_log_probs);

  // Returns an id for each word and each line end.
  vector<i32> encode(In<u8> text) const;
  // Returns a word's id, or NONE if it is not a word of the vocabulary.
  i64 find_id(Text word) const;

 private:
  void add_word(const HashedWord& word, i32 id);
  i32 id_at(i64 index) const;
  i32 encode_unknown(const HashedWord& word) const;

  WordTable words;
  // The first words, which are nearly all of them, have their indices in `words` as their ids.
  i64 num_in_order = 0;
  vector<i32> later_ids;
  In<i32> spelling_rows;
  In<float> spelling_log_probs;
};

}  // namespace NCE_ISA
