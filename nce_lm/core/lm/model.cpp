#include "lm/model.h"

#include <cmath>

namespace NCE_ISA {

Model::Model(const Settings& settings, const WeightReader& read_weight, EmbeddingTable input_table,
             EmbeddingTable output_table, const Trie* trie)
    : vocab_size(settings.vocab_size),
      end_id(settings.end_id),
      unk_id(settings.unk_id),
      network(read_weight, std::move(input_table), vocab_size, settings.dim, settings.num_layers,
              settings.span),
      output_table(std::move(output_table)),
      log_unigram(read_weight("log_unigram", vocab_size)),
      gamma(read_weight("gamma", 1)[0]),
      trie(trie),
      gate_layout(trie != nullptr ? trie->order() : 0, settings.has_cache),
      cache_settings{
          .log_unigram = log_unigram,
          .end_id = i32(end_id),
          .unk_id = i32(unk_id),
          .capacity = gate_layout.has_cache && settings.fills_cache ? HISTORY_CACHE_SIZE : 0} {
  require(min(end_id, unk_id) >= 0 && max(end_id, unk_id) < vocab_size);
  if (trie != nullptr) {
    require(trie->vocab_size() == vocab_size && trie->end_id == end_id);
    gate_parameters = GateParameters(read_weight, gate_layout, network.dim, settings.gate_dim);
    gate = Gate(gate_parameters, gate_layout, network.dim);
  }
}

// It is never inlined, so that single words and running text are rounded in the same way.
[[gnu::noinline]] void Model::score_words(In<i32> words, View hidden, View vectors,
                                          float* scores) const {
  output_table.read_rows(words, vectors);
  with_known_width(network.padded_dim, [&](auto width) {
    const auto products = [&](i64 token) {
      Floats sums{score_offset(words[token])};  // in the first lane only
      for (i64 i = 0; i < width; i += LANES) {
        sums += load(hidden[token] + i) * load(vectors[token] + i);
      }
      return sums;
    };
    reduce_each(len(words), products, SUM, scores);
  });
}

LinearLayer Model::build_output_layer() const {
  LinearLayer layer(network.dim, vocab_size);
  AlignedFloats word_vector(network.padded_dim);
  for (i64 word = 0; word < vocab_size; ++word) {
    output_table.read_row(word, word_vector.data());
    for (i64 i = 0; i < network.dim; ++i) {
      layer.weight(i, word) = word_vector[i];
    }
    layer.bias(word) = score_offset(word);
  }
  for (i64 output = vocab_size; output < padded(vocab_size); ++output) {
    layer.bias(output) = NEGLIGIBLE_SCORE;
  }
  return layer;
}

std::tuple<vector<float>, vector<float>, vector<i32>> Model::compute_gate_logits(
    In<float> hidden, In<float> counts, In<float> cache) const {
  const i64 dim = network.dim;
  const i64 num_tokens = len(hidden) / dim;
  const i64 num_levels = gate_layout.num_levels;
  require(trie != nullptr && len(hidden) == num_tokens * dim);
  const TokenCounts all_counts = view_token_counts(counts, num_levels, num_tokens);
  const i64 num_cache_rows = gate_layout.has_cache ? CacheEvidence::NUM_ROWS : 0;
  require(len(cache) == num_cache_rows * num_tokens);

  GateParameters uncorrected = gate_parameters;
  uncorrected.sharpness = 1;
  uncorrected.corrections = {};
  const Gate uncorrected_gate(uncorrected, gate_layout, dim);
  Gate::Workspace workspace(uncorrected_gate);
  const GateEvidence evidence(gate_layout, CHUNK_SIZE);

  vector<float> logits;
  vector<float> observed_log_probs;
  vector<i32> num_known_contexts;
  for (i64 first = 0; first < num_tokens; first += CHUNK_SIZE) {
    const i64 chunk_size = min(num_tokens - first, CHUNK_SIZE);
    const View chunk_hidden{const_cast<float*>(&hidden[first * dim]), dim};
    evidence.counts.copy_from(all_counts.from(first), chunk_size);
    for (i64 row = 0; row < num_cache_rows; ++row) {
      std::copy_n(&cache[row * num_tokens + first], chunk_size, evidence.cache.rows[row]);
    }
    uncorrected_gate.compute_logits(chunk_hidden, evidence, chunk_size, false, workspace);
    workspace.inputs.compute_probs(evidence, chunk_size);
    for (i64 token = 0; token < chunk_size; ++token) {
      for (i64 component = 0; component < gate_layout.num_components(); ++component) {
        const float prior = workspace.priors[component][token];
        const float logit = workspace.learnt_logits[component][token] + prior;
        logits.push_back(prior > MASKED_LOGIT ? logit : -INFINITY);
        if (component != SOFTMAX_COMPONENT) {
          observed_log_probs.push_back(std::log(workspace.inputs.probs[component][token]));
        }
      }
      num_known_contexts.push_back(i32(workspace.num_known_contexts[token]));
    }
  }
  return {std::move(logits), std::move(observed_log_probs), std::move(num_known_contexts)};
}

}  // namespace NCE_ISA
