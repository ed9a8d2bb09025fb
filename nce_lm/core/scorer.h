// From ids to log-probabilities: the network, ln Z, the counts and the gate that mixes them.
#pragma once

#include "network.h"
#include "trie.h"

namespace NCE_ISA {

constexpr i64 GATE_WIDTH = 32;
constexpr float SHUT = -1e4;  // the logit of a part that has no words

// It is only read, so threads share it.
struct Model {
  Model(const Weight& weight, const Table& input, Table output, const Trie* trie, i64 size, i64 dim,
        i64 layers, i64 span, i64 end_id, i64 unk_id);

  Weights output_layer() const;  // a copy, for whole distributions

  Network network;
  Table output;
  const Trie* trie;
  In<float> log_unigram;
  float gamma;
  i64 size, order, end_id, unk_id;
  Weights gate_of_hidden, gate_of_counts, gate_output;
  Matrix corrections;  // for each number of known contexts
  float sharpness = 1;
  Weights uncorrected_gate_output;  // without the sharpness, and with its own bias
};

// How ln Z is found: from a head, if there is one; or else over the words with a `shortlist`
// weight, or over all; or else it is the `constant`, if that is a number.
struct Normaliser {
  Normaliser(const Model& model, In<float> head_vectors, In<float> head_offsets,
             In<float> shortlist, float constant, bool spells, bool in_int8);

  const Model& model;
  i64 head_size;
  Weights head;
  In<float> shortlist;
  vector<i32> listed;
  vector<float> offsets;  // of the listed words
  float constant;
  bool spells;  // whether an unknown word pays for its spelling
  bool in_int8;
};

// What is wanted of each token. Any but the first may be empty.
struct Results {
  Out<double> log_probs;
  Out<float> log_zs, reliances;
  Out<i32> longest;   // the count of the longest n-gram, or 2 if that is less
  Out<float> hidden;  // with these, the counts are not mixed in
};

// One thread's room to work in.
class Scorer {
 public:
  explicit Scorer(const Normaliser& normaliser);

  // The tokens from `first` on. Their history starts at that place or, for -1, with their line. If
  // it `continues`, it has read an earlier part of this history. `found` stands in for the trie.
  void score(In<i32> ids, i64 first, i64 history, bool continues, In<i64> found,
             const Results& results);

  // A state is the LSTM's memory, the latest words, and what the counts said of the last.
  vector<u8> start_state() const;
  // Scores a word, and makes the state the next one. Also gives the longest n-gram's length.
  std::pair<double, i64> step(Out<u8> state, i32 word);
  // For each row: reads the last of its `latest` words into its memory, and gives the hidden
  // vector.
  vector<float> read(In<i32> latest, Out<float> memories, i64 rows);

  // [rows, V]: the exact log-probability of every word, after each row of `latest` words.
  void distributions(const Weights& vocabulary, In<float> vectors, In<i32> latest, Out<float> out);

  // The gate's logits before sharpness and corrections, [tokens, components]; each token's
  // log-probability under each count component, [tokens, components - 1]; and the number of its
  // contexts that were counted, [tokens].
  std::tuple<vector<float>, vector<float>, vector<i32>> gate_logits(In<float> vectors,
                                                                    In<i64> matches);

  i64 memory_size() const { return room.state_size; }
  i64 latest_words;  // that the network and the counts see

 private:
  Chunk take(In<i32> ids, i64 first, i64 count, i64 history);
  const Matches* look_up(const Chunk& chunk);
  void predict(const Chunk& chunk, const Matches* found);
  void normalise_by_head(i64 count);
  void normalise_by_words(const Chunk& chunk);
  void run_gate(const Matches* found, i64 count, bool is_corrected);
  void mix(const Matches* found, i64 count);
  float add_counts(In<i32> latest, float* counted);
  double log_prob(i64 token, i32 id) const;

  const Normaliser& normaliser;
  const Model& model;
  Network::Room room;
  View hidden;   // the vectors of the chunk in hand
  i64 done = 0;  // how far the LSTM has read
  vector<i32> words;
  vector<u8> starts;
  vector<Matches> own_found;
  Matrix terms, columns, block, features, by_part, inner, logits;
  Matrix whole;    // for `distributions`
  Matrix figures;  // a row each, with a column for each token
};

// For a word at a time. A state ends with a mark of whose it is.
struct Stepper {
  Stepper(const Normaliser& normaliser, u64 mark);
  bool owns(In<u8> state) const;
  std::pair<double, i64> step(In<u8> state, i32 word);  // into `next`

  Scorer scorer;
  vector<u8> start, next;
  i64 end_id;
};

// ln Σ exp(hidden · vector + offset) over the words, for each hidden vector.
vector<float> log_partition(In<float> hidden, In<float> vectors, In<float> offsets);

}  // namespace NCE_ISA
