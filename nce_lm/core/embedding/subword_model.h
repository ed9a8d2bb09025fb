// Cuts a word into subwords by WordPiece or by the unigram model, as the `tokenizers` library does.
#pragma once

#include <string>

#include "text/word_table.h"

namespace NCE_ISA {

// A tokenizer's vocabulary. It is only read, so threads share it.
class SubwordModel {
 public:
  // A token's id is its index. With a `log_probs` entry for each token it is a unigram model, whose
  // words start with ▁. With none it is WordPiece, whose later subwords start with ##.
  SubwordModel(In<Text> tokens, In<double> log_probs, i32 unk_id);

  // The best way to cut a word up to some byte, for the unigram model's Viterbi search.
  struct Path {
    double log_prob;
    i64 last_start;  // where its last subword starts, or NONE if no path has been found
    i32 last_id;
  };
  struct Workspace {
    std::string spelling;
    vector<Path> paths;
  };

  // Appends the ids of a normalised word's subwords.
  void append_subwords(Text word, Workspace& workspace, vector<i32>& ids) const;

  // Whether every mark of ASCII's punctuation is a word by itself, as it is for BERT.
  bool splits_punctuation() const { return log_probs.empty(); }

 private:
  template <class Visit> void for_each_token_at(Text text, i64 min_size, Visit visit) const;
  void append_word_pieces(Text word, std::string& spelling, vector<i32>& ids) const;
  void append_likeliest(Text word, Workspace& workspace, vector<i32>& ids) const;

  // All the starts of the tokens, in whole characters. It serves as a trie.
  WordTable prefixes;
  vector<i32> id_by_prefix;  // or NONE for a prefix that is not a token
  vector<double> log_probs;
  double unk_log_prob = 0;
  i32 unk_id;
};

}  // namespace NCE_ISA
