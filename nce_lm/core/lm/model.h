// A trained language model, laid out for scoring.
#pragma once

#include "lm/gate.h"

namespace NCE_ISA {

// It is only read, so threads share it. A `Scorer` runs it.
//
// The *score* of the word w is hidden vector · output_table[w] + score_offset(w), and the softmax's
// log-probability is that minus ln Z. If the model has a trie, the gate mixes in the counts.
struct Model {
  struct Settings {
    i64 vocab_size;
    i64 dim;
    i64 gate_dim;
    i64 num_layers;  // of an LSTM, or else 0
    i64 span;        // of a log-bilinear network, or else 0
    i64 end_id;
    i64 unk_id;
    bool has_cache;    // whether the gate has the history cache's components
    bool fills_cache;  // If not, that cache stays empty.
  };

  // `trie` is null for a model without counts.
  Model(const Settings& settings, const WeightReader& read_weight, EmbeddingTable input_table,
        EmbeddingTable output_table, const Trie* trie);

  float score_offset(i64 word) const { return log_unigram[word] - gamma; }

  // Returns how many of a history's latest words the counts or the network read directly.
  i64 context_size() const { return std::max({gate_layout.num_levels, network.span, i64{1}}); }

  // Starts to load what `score_words` will read.
  void prefetch_outputs(In<i32> words) const {
    output_table.prefetch_rows(words);
    for (const i32 word : words) {
      prefetch(&log_unigram[word]);
    }
  }

  // Writes each word's score, given its row of `hidden`, to `scores`, which must be padded.
  // `vectors` is a workspace of [words, dim].
  void score_words(In<i32> words, View hidden, View vectors, float* scores) const;

  // Returns a layer that turns a hidden vector into every word's score. It copies the whole table.
  LinearLayer build_output_layer() const;

  // Runs the gate without its sharpness and corrections, so that those can be fitted. `hidden` is
  // [tokens, dim], `counts` has their `TokenCounts`, and `cache` their `CacheEvidence` if the gate
  // has a cache. It returns:
  // - the logits, as [tokens, components], with -inf for a masked component;
  // - each token's log-probability under each later component, as [tokens, components - 1];
  // - the number of each token's contexts that the counts know, which picks its corrections.
  std::tuple<vector<float>, vector<float>, vector<i32>> compute_gate_logits(In<float> hidden,
                                                                            In<float> counts,
                                                                            In<float> cache) const;

  i64 vocab_size;
  i64 end_id;
  i64 unk_id;
  Network network;
  EmbeddingTable output_table;
  In<float> log_unigram;
  float gamma;  // a constant that NCE learns, so that ln Z is near 0
  const Trie* trie;
  GateLayout gate_layout;
  CacheSettings cache_settings;
  GateParameters gate_parameters;
  Gate gate;
};

}  // namespace NCE_ISA
