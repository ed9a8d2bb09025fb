#include "lm/leave_one_out.h"

#include <cmath>

namespace NCE_ISA {
namespace {

// One training token in this many sees an empty history cache. So the gate also learns to do
// without that cache, as it must in a filter.
constexpr i64 EMPTY_CACHE_PERIOD = 16;

// Returns the match that the token at `position` would have if that occurrence had not been
// counted. An n-gram or a context that would then have fallen below its minimum count is *lost*, as
// pruning would have removed it. A lost n-gram's other occurrences move from `total` to `pruned`. A
// lost context had no successor left anyway, so only its `pruned` needs to be cleared.
inline NgramMatch leave_out(const CountedCorpus& corpus, const NgramMatch& match, i64 position) {
  bool was_counted = match.context != NONE;
  if (corpus.block_length != 0) {
    // Only part of the corpus was counted: the n-grams whose second words lie near the start of a
    // block. Adding `block_length` keeps the operand of % from being negative.
    const i64 second_word = position + 1 - match.context_length;
    was_counted &=
        (second_word + corpus.block_length) % corpus.block_length < corpus.counted_per_block;
  }
  const bool is_ngram_lost =
      was_counted & (match.count == corpus.min_counts[match.context_length + 1]);
  const i64 context_count = match.total + match.pruned - i64{was_counted};
  const bool is_context_lost = context_count < corpus.min_counts[match.context_length];

  NgramMatch without = match;
  without.count = is_ngram_lost ? 0 : match.count - (was_counted & (match.count > 0));
  without.num_successors = match.num_successors - i64{is_ngram_lost};
  without.total = match.total - match.count + without.count;
  without.pruned = is_context_lost ? 0 : context_count - without.total;
  return without;
}

CacheSettings make_cache_settings(const CountedCorpus& corpus) {
  const auto end_id = i32(corpus.trie != nullptr ? corpus.trie->end_id : 0);
  // A corpus has no unknown words, so the id of <unk> is never needed.
  return {.log_unigram = corpus.log_unigram,
          .end_id = end_id,
          .unk_id = end_id,
          .capacity = HISTORY_CACHE_SIZE};
}

Matrix make_row_per_token(i64 num_tokens, i64 num_columns) {
  return {round_up(num_tokens, TRANSPOSE_BLOCK), num_columns};
}

// Replaces each number by its logarithm, and each zero by `log_of_zero`.
void take_logarithms(float* row, i64 count, float log_of_zero) {
  for (i64 i = 0; i < count; i += LANES) {
    const Floats values = load(row + i);
    store(row + i, if_positive(values, log(values), broadcast(log_of_zero)));
  }
}

}  // namespace

LeaveOneOutInputs::LeaveOneOutInputs(const CountedCorpus& corpus, i64 window, i64 num_sequences)
    : features(make_row_per_token(window * num_sequences, corpus.gate_layout().num_features())),
      presences(make_row_per_token(window * num_sequences, corpus.gate_layout().num_components())),
      probs(make_row_per_token(window * num_sequences, corpus.gate_layout().num_components())),
      corpus(corpus),
      window(window),
      num_sequences(num_sequences),
      matches((1 + CHUNK_SIZE) * corpus.gate_layout().num_levels),
      cache(make_cache_settings(corpus)),
      evidence(corpus.gate_layout(), window * num_sequences),
      inputs(corpus.gate_layout(), window * num_sequences) {}

// Lays the sequences end to end in `text`, after a line end, so that the trie can look them up as
// running text. Wherever a token does not follow the one before it in the corpus, its own context
// is inserted before it.
void LeaveOneOutInputs::assemble_text(const i64* positions, i64 step_stride) {
  const auto end_id = i32(corpus.trie->end_id);
  const auto word_at = [&](i64 position) { return position < 0 ? end_id : corpus.ids[position]; };
  const i64 max_context = inputs.layout.num_levels;
  text.assign(1, end_id);
  origins.assign(1, {NONE, 0});
  i64 previous_position = NONE;
  for (i64 sequence = 0; sequence < num_sequences; ++sequence) {
    for (i64 step = 0; step < window; ++step) {
      const i64 position = positions[step * step_stride + sequence];
      require(position >= 0 && position < len(corpus.ids));
      if (position != previous_position + 1) {
        // The context goes back as far as the counts see, or to the line end before it.
        i64 context_start = position - 1;
        while (context_start > position - max_context && word_at(context_start) != end_id) {
          --context_start;
        }
        for (i64 earlier = context_start; earlier < position; ++earlier) {
          text.push_back(word_at(earlier));
          origins.push_back({NONE, earlier});
        }
      }
      text.push_back(corpus.ids[position]);
      origins.push_back({step * num_sequences + sequence, position});
      previous_position = position;
    }
  }
  require_within(In<i32>(text), 0, corpus.trie->vocab_size());
}

// Fills the cache's evidence, for each run of a sequence's tokens that are neighbours in the
// corpus.
void LeaveOneOutInputs::search_histories(const i64* positions, i64 step_stride) {
  for (i64 sequence = 0; sequence < num_sequences; ++sequence) {
    const auto position_at = [&](i64 step) { return positions[step * step_stride + sequence]; };
    cache.describe_positions(corpus.ids, corpus.document_starts, window, position_at,
                             evidence.cache.from(sequence), num_sequences);
    for (i64 step = 0; step < window; ++step) {
      if (position_at(step) % EMPTY_CACHE_PERIOD == 0) {
        evidence.cache.clear_column(step * num_sequences + sequence);
      }
    }
  }
}

void LeaveOneOutInputs::compute(const i64* positions, i64 step_stride) {
  const Trie& trie = *corpus.trie;
  const GateLayout layout = inputs.layout;
  const i64 num_levels = layout.num_levels;
  require(len(corpus.min_counts) == trie.order() + 1);
  assemble_text(positions, step_stride);

  // If everything was counted and kept, a context with a count of 1 occurred only here. Leaving the
  // token out would empty it, so it need not be searched.
  const i64 min_context_count = trie.is_unpruned && corpus.block_length == 0 ? 2 : 0;
  // The first row of `matches` belongs to the token before the chunk.
  NgramMatch* rows = &matches[num_levels];
  for (i64 first = 1; first < len(text); first += CHUNK_SIZE) {
    const i64 chunk_size = min(len(text) - first, CHUNK_SIZE);
    trie.look_up(&text[first], chunk_size, rows, min_context_count);
    for (i64 i = 0; i < chunk_size; ++i) {
      const Origin origin = origins[first + i];
      if (origin.token == NONE) {
        continue;
      }
      for (i64 level = 0; level < num_levels; ++level) {
        const NgramMatch& match = rows[i * num_levels + level];
        evidence.counts.set_match(level, origin.token, leave_out(corpus, match, origin.position));
      }
    }
    std::copy_n(rows + (chunk_size - 1) * num_levels, num_levels, matches.begin());
  }

  if (layout.has_cache) {
    search_histories(positions, step_stride);
  }

  const i64 num_tokens = window * num_sequences;
  inputs.describe_contexts(evidence, num_tokens);
  inputs.compute_probs(evidence, num_tokens);
  transpose(features, inputs.features, layout.num_features(), num_tokens);
  transpose(presences, inputs.presences, layout.num_components(), num_tokens);
  transpose(probs, inputs.probs, layout.num_components(), num_tokens);
}

vector<float> compute_leave_one_out_features(const CountedCorpus& corpus, In<i64> positions,
                                             i64 num_sequences) {
  constexpr i64 MAX_GROUP_SIZE = 8;  // sequences at a time, so that their rows stay in the cache
  require(corpus.trie != nullptr && num_sequences > 0 && len(positions) % num_sequences == 0);
  const i64 window = len(positions) / num_sequences;
  const i64 num_features = corpus.gate_layout().num_features();
  const i64 num_components = corpus.gate_layout().num_components();
  const i64 row_size = num_features + num_components + (num_components - 1);
  vector<float> rows(len(positions) * row_size);

  const i64 group_size = min(num_sequences, MAX_GROUP_SIZE);
  LeaveOneOutInputs group(corpus, window, group_size);
  for (i64 num_done = 0; num_done < num_sequences; num_done += group_size) {
    // The last group overlaps the one before it, so that all have the same size.
    const i64 first_sequence = min(num_done, num_sequences - group_size);
    group.compute(positions.data() + first_sequence, num_sequences);
    for (i64 step = 0; step < window; ++step) {
      for (i64 sequence = 0; sequence < group_size; ++sequence) {
        const i64 token = step * group_size + sequence;
        take_logarithms(group.presences[token], num_components, MASKED_LOGIT);
        take_logarithms(group.probs[token], num_components, -INFINITY);
        float* to = &rows[(step * num_sequences + first_sequence + sequence) * row_size];
        to = std::copy_n(group.features[token], num_features, to);
        to = std::copy_n(group.presences[token], num_components, to);
        std::copy_n(group.probs[token] + 1, num_components - 1, to);
      }
    }
  }
  return rows;
}

}  // namespace NCE_ISA
