#include "lm/scorer.h"

namespace NCE_ISA {
namespace {

// The tokens that the network takes in one call. An LSTM needs many lines to run them side by side.
constexpr i64 MAX_RANGE_SIZE = 32 * CHUNK_SIZE;

static_assert(CHUNK_SIZE <= CountReader::MAX_TOKENS);

}  // namespace

Scorer::Scorer(const Normaliser& normaliser, const HashIndex* index)
    : normaliser(normaliser),
      model(normaliser.model),
      tokens(model, MAX_RANGE_SIZE),
      network_workspace(model.network, normaliser.use_int8),
      cache(model.cache_settings),
      log_z_estimator(normaliser),
      gate_workspace(model.gate),
      evidence(model.gate_layout, CHUNK_SIZE),
      output_vectors(CHUNK_SIZE, model.network.dim),
      mixture_weights(Matrix::with_odd_stride(model.gate_layout.num_components(), CHUNK_SIZE)),
      chunk_log_probs(CHUNK_SIZE),
      chunk_log_zs(CHUNK_SIZE),
      chunk_posteriors(CHUNK_SIZE, 1) {
  if (model.trie != nullptr) {
    count_reader.emplace(*model.trie, index);
  }
}

void Scorer::score(In<i32> ids, i64 first, i64 history_start, bool continues,
                   In<float> given_counts, const TokenResults& results) {
  const i64 num_tokens = len(results.log_probs);
  const auto fits = [&](const auto& array, i64 row_size) {
    return array.empty() || len(array) == num_tokens * row_size;
  };
  require(first >= 0 && first + num_tokens <= len(ids));
  require(history_start >= NONE && history_start <= first);
  require(fits(results.log_zs, 1) && fits(results.softmax_posteriors, 1));
  require(fits(results.longest_ngram_counts, 1) && fits(results.hidden, model.network.dim));
  const bool uses_counts = count_reader && results.hidden.empty();

  catch_up(ids, first, history_start, continues);
  for (i64 range_offset = 0; range_offset < num_tokens; range_offset += MAX_RANGE_SIZE) {
    const i64 range_size = min(num_tokens - range_offset, MAX_RANGE_SIZE);
    const TokenRange range = tokens.load(ids, first + range_offset, range_size, history_start);
    model.network.compute_hidden(range, network_workspace);

    for (i64 chunk_start = 0; chunk_start < range_size; chunk_start += CHUNK_SIZE) {
      const i64 offset = range_offset + chunk_start;  // among the tokens that are scored
      const TokenRange chunk = range.chunk_at(chunk_start);
      const In<i32> words(chunk.words, chunk.size);
      const View hidden = network_workspace.hidden.from(chunk_start);
      // The look-ups come before the softmax, to give these prefetches time.
      model.prefetch_outputs(words);
      if (uses_counts) {
        find_counts(chunk, given_counts, len(ids), first + offset);
        search_history(ids, first + offset, chunk.size, history_start);
      }
      compute_softmax(words, hidden);
      if (uses_counts) {
        model.gate.compute_weights(hidden, evidence, chunk.size, normaliser.use_int8,
                                   gate_workspace, mixture_weights);
        model.gate.mix(mixture_weights, evidence, chunk.size, chunk_log_probs.data(),
                       chunk_posteriors.data());
      }
      write_results(ids.subspan(first + offset, chunk.size), hidden, results, offset);
    }
  }
  num_read = first + num_tokens;
}

// Brings an LSTM's state up to `first`, by reading the earlier tokens of that token's history.
// Other threads score those tokens, so their hidden vectors are thrown away.
void Scorer::catch_up(In<i32> ids, i64 first, i64 history_start, bool continues) {
  if (model.network.num_layers == 0) {
    return;
  }
  const auto is_history_start = [&](i64 position) {
    return history_start < 0 ? ids[position - 1] == model.end_id : position <= history_start;
  };
  const i64 first_unread = continues ? num_read : 0;
  i64 start = first;
  while (start > first_unread && !is_history_start(start)) {
    --start;
  }
  for (; start < first; start += MAX_RANGE_SIZE) {
    const i64 count = min(first - start, MAX_RANGE_SIZE);
    model.network.compute_hidden(tokens.load(ids, start, count, history_start), network_workspace);
  }
}

// Fills the evidence's counts for a chunk that starts at `position`, in a text of `text_size`
// tokens.
inline void Scorer::find_counts(const TokenRange& chunk, In<float> given_counts, i64 text_size,
                                i64 position) {
  const TokenCounts& counts = evidence.counts;
  if (!given_counts.empty()) {
    const TokenCounts text_counts = view_token_counts(given_counts, counts.num_levels, text_size);
    counts.copy_from(text_counts.from(position), chunk.size);
  } else if (count_reader) {
    count_reader->read(chunk.words, chunk.size, counts);
  }
}

// Fills the evidence of the cache, for a chunk that starts at `position`. If the cache is to stay
// empty, the evidence keeps its zeros.
inline void Scorer::search_history(In<i32> ids, i64 position, i64 count, i64 history_start) {
  if (model.cache_settings.capacity > 0) {
    const In<i64> document_starts(&history_start, history_start == NONE ? 0 : 1);
    cache.describe_text(ids, document_starts, position, count, evidence.cache);
  }
}

// Fills the chunk's log-probabilities and ln Z, as if the softmax were the whole model.
inline void Scorer::compute_softmax(In<i32> words, View hidden) {
  log_z_estimator.estimate(hidden, len(words), chunk_log_zs.data());
  model.score_words(words, hidden, output_vectors, chunk_log_probs.data());
  normaliser.normalise(words, chunk_log_probs.data(), chunk_log_zs.data());
}

// Copies the chunk's results to `results`, from `offset` on.
inline void Scorer::write_results(In<i32> chunk_ids, View hidden, const TokenResults& results,
                                  i64 offset) const {
  constexpr float MAX_REPORTED_COUNT = 2;
  const i64 num_tokens = len(chunk_ids);
  normaliser.finish_log_probs(chunk_ids, chunk_log_probs.data(), &results.log_probs[offset]);
  if (!results.log_zs.empty()) {
    std::copy_n(chunk_log_zs.data(), num_tokens, &results.log_zs[offset]);
  }
  if (!results.softmax_posteriors.empty()) {
    std::copy_n(chunk_posteriors.data(), num_tokens, &results.softmax_posteriors[offset]);
  }
  if (!results.longest_ngram_counts.empty()) {
    i32* reported_counts = &results.longest_ngram_counts[offset];
    if (count_reader) {
      const float* longest = evidence.counts.ngram_counts[evidence.counts.num_levels - 1];
      std::transform(longest, longest + num_tokens, reported_counts, [](float count) {
        return i32(count < MAX_REPORTED_COUNT ? count : MAX_REPORTED_COUNT);
      });
    } else {
      std::fill_n(reported_counts, num_tokens, 0);
    }
  }
  if (!results.hidden.empty()) {
    const i64 dim = model.network.dim;
    for (i64 token = 0; token < num_tokens; ++token) {
      std::copy_n(hidden[token], dim, &results.hidden[(offset + token) * dim]);
    }
  }
}

}  // namespace NCE_ISA
