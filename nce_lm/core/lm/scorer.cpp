#include "lm/scorer.h"

#include <cmath>

namespace NCE_ISA {
namespace {

// The tokens that the network takes in one call. An LSTM needs many lines to run them side by side.
constexpr i64 MAX_RANGE_SIZE = 32 * CHUNK_SIZE;

// Rounds to a multiple of 2⁻³², so that log-probabilities add up to the same total in any order.
double round_to_grid(double log_prob) {
  constexpr double OFFSET = 0x1.8p20;  // A double of this size has 32 bits after the point.
  return log_prob + OFFSET - OFFSET;
}

// Returns Σ exp(score - shift). It sums in blocks, or rounding would lose the rare words.
double sum_exp_precisely(const float* scores, i64 count, float shift) {
  constexpr i64 BLOCK_SIZE = 1024;
  double total = 0;
  for (i64 first = 0; first < count; first += BLOCK_SIZE) {
    total += sum_exp(scores + first, min(count - first, BLOCK_SIZE), shift);
  }
  return total;
}

}  // namespace

Scorer::Scorer(const Normaliser& normaliser)
    : context_size(std::max(
          {normaliser.model.gate_layout.num_levels, normaliser.model.network.span, i64{1}})),
      normaliser(normaliser),
      model(normaliser.model),
      num_levels(model.gate_layout.num_levels),
      words(context_size + 1 + MAX_RANGE_SIZE),
      starts_history(words.size()),
      network_workspace(model.network, normaliser.use_int8),
      log_z_estimator(normaliser),
      gate_workspace(model.gate_layout),
      matches((MAX_ORDER + CHUNK_SIZE) * num_levels),
      output_vectors(CHUNK_SIZE, model.network.dim),
      chunk_log_probs(CHUNK_SIZE),
      chunk_log_zs(CHUNK_SIZE),
      chunk_posteriors(CHUNK_SIZE) {}

// Loading tokens

// Copies `count` tokens and their context as the model sees them. Unknown words become <unk>, and
// whatever lies before the start of `ids` is a line end.
inline TokenRange Scorer::load_tokens(In<i32> ids, i64 first, i64 count, i64 history_start) {
  const i64 num_earlier = context_size + 1;
  for (i64 i = 0; i < num_earlier + count; ++i) {
    const i64 position = first - num_earlier + i;
    const i64 id = position < 0 ? model.end_id : ids[position];
    require(id < model.vocab_size, "an id is out of range");
    words[i] = i32(id < 0 ? model.unk_id : id);
    if (history_start < 0) {
      starts_history[i] = u8(i > 0 && words[i - 1] == model.end_id);
    } else {
      starts_history[i] = u8(position == history_start);
    }
  }
  return {&words[num_earlier], &starts_history[num_earlier], count};
}

// Loads a single token that follows the `context_size` latest words. Each line is its own history.
inline TokenRange Scorer::load_one_token(In<i32> latest_words, i32 id) {
  require(id < model.vocab_size);
  TokenRange token = load_tokens(latest_words, context_size, 0, NONE);
  const i64 index = context_size + 1;
  words[index] = i32(id < 0 ? model.unk_id : id);
  starts_history[index] = u8(words[index - 1] == model.end_id);
  token.size = 1;
  return token;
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
    model.network.compute_hidden(load_tokens(ids, start, count, history_start), network_workspace);
  }
}

// The stages of a chunk

inline void Scorer::prefetch_output(i32 word) const {
  model.output_table.prefetch_row(word);
  prefetch(&model.log_unigram[word]);
}

// Returns the chunk's matches, as [tokens, levels].
//
// A token's look-up builds on the row of the token before. So this starts a few tokens early, from
// an empty row, which gives the chunk's first token its longest context.
const NgramMatch* Scorer::look_up_matches(const TokenRange& chunk) {
  i64 num_earlier = 0;
  while (num_earlier < num_levels - 1 && chunk.words[-num_earlier - 1] != model.end_id) {
    ++num_earlier;
  }
  std::fill_n(matches.begin(), num_levels, NgramMatch{});
  NgramMatch* rows = &matches[num_levels];
  model.trie->look_up(chunk.words - num_earlier, num_earlier + chunk.size, rows);
  return rows + num_earlier * num_levels;
}

// Fills the chunk's results as if the softmax were the whole model.
void Scorer::compute_softmax(const TokenRange& chunk, View hidden) {
  const i64 num_tokens = chunk.size;
  float* scores = chunk_log_probs.data();
  for (i64 token = 0; token < num_tokens; ++token) {
    model.output_table.read_row(chunk.words[token], output_vectors[token]);
  }
  for (i64 token = 0; token < num_tokens; ++token) {
    scores[token] = model.score_offset(chunk.words[token]) +
                    dot(hidden[token], output_vectors[token], model.network.padded_dim);
  }
  log_z_estimator.estimate(chunk, hidden, scores, chunk_log_zs.data());
  add(scores, chunk_log_zs.data(), num_tokens, -1);
  fill(chunk_posteriors.data(), num_tokens, 1);
}

// Replaces the softmax's results with the mixture's.
inline void Scorer::mix_in_counts(View hidden, const NgramMatch* chunk_matches, i64 num_tokens) {
  model.gate.compute_logits(hidden, chunk_matches, num_tokens, normaliser.use_int8, gate_workspace);
  Gate::mix(gate_workspace, num_tokens, chunk_log_probs.data(), chunk_posteriors.data());
}

// Returns the log-probability of a token of the chunk, with the cost of an unknown word's spelling.
inline double Scorer::final_log_prob(i64 token, i32 id) const {
  const double spelling = normaliser.charges_spelling && id < 0 ? std::bit_cast<float>(id) : 0;
  return round_to_grid(chunk_log_probs[token] + spelling);
}

// Copies the chunk's results to `results`, from `offset` on. `chunk_matches` may be null.
inline void Scorer::write_results(In<i32> chunk_ids, View hidden, const NgramMatch* chunk_matches,
                                  const TokenResults& results, i64 offset) const {
  constexpr i64 MAX_REPORTED_COUNT = 2;
  const i64 dim = model.network.dim;
  for (i64 token = 0; token < len(chunk_ids); ++token) {
    const i64 index = offset + token;
    results.log_probs[index] = final_log_prob(token, chunk_ids[token]);
    if (!results.log_zs.empty()) {
      results.log_zs[index] = chunk_log_zs[token];
    }
    if (!results.softmax_posteriors.empty()) {
      results.softmax_posteriors[index] = chunk_posteriors[token];
    }
    if (!results.longest_ngram_counts.empty()) {
      const i64 longest = token * num_levels + num_levels - 1;
      const i64 count = chunk_matches != nullptr ? chunk_matches[longest].count : 0;
      results.longest_ngram_counts[index] = i32(min(count, MAX_REPORTED_COUNT));
    }
    if (!results.hidden.empty()) {
      std::copy_n(hidden[token], dim, &results.hidden[index * dim]);
    }
  }
}

// Running text

void Scorer::score(In<i32> ids, i64 first, i64 history_start, bool continues, In<i64> given_matches,
                   const TokenResults& results) {
  const i64 num_tokens = len(results.log_probs);
  const auto fits = [&](const auto& array, i64 row_size) {
    return array.empty() || len(array) == num_tokens * row_size;
  };
  require(first >= 0 && first + num_tokens <= len(ids) && history_start <= first);
  require(fits(results.log_zs, 1) && fits(results.softmax_posteriors, 1));
  require(fits(results.longest_ngram_counts, 1) && fits(results.hidden, model.network.dim));
  require(fits(given_matches, num_levels * MATCH_FIELDS));
  const auto* given_rows = reinterpret_cast<const NgramMatch*>(given_matches.data());
  const bool uses_counts = num_levels > 0 && results.hidden.empty();

  catch_up(ids, first, history_start, continues);
  for (i64 range_offset = 0; range_offset < num_tokens; range_offset += MAX_RANGE_SIZE) {
    const i64 range_size = min(num_tokens - range_offset, MAX_RANGE_SIZE);
    const TokenRange range = load_tokens(ids, first + range_offset, range_size, history_start);
    model.network.compute_hidden(range, network_workspace);

    for (i64 chunk_start = 0; chunk_start < range_size; chunk_start += CHUNK_SIZE) {
      const i64 offset = range_offset + chunk_start;  // among the tokens that are scored
      const TokenRange chunk = range.chunk_at(chunk_start);
      const View hidden = network_workspace.hidden.from(chunk_start);
      for (const i32 word : In<i32>(chunk.words, chunk.size)) {
        prefetch_output(word);
      }
      // The look-ups come before the softmax, to give those prefetches time.
      const NgramMatch* chunk_matches = nullptr;
      if (uses_counts) {
        chunk_matches =
            given_matches.empty() ? look_up_matches(chunk) : given_rows + offset * num_levels;
      }
      compute_softmax(chunk, hidden);
      if (uses_counts) {
        mix_in_counts(hidden, chunk_matches, chunk.size);
      }
      write_results(ids.subspan(first + offset, chunk.size), hidden, chunk_matches, results,
                    offset);
    }
  }
  num_read = first + num_tokens;
}

// One word at a time

// Rebuilds the previous token's row at the start of `matches`, and prefetches for the look-up that
// will follow it. A state comes from the caller, so its numbers are not trusted.
inline void Scorer::restore_matches(In<SavedMatch> saved, const TokenRange& token) {
  const i32 word = token.words[0];
  for (i64 level = 0; level < len(saved); ++level) {
    // The n-gram that was matched at this level is the next token's context at the level above.
    const TrieLevel& contexts = model.trie->levels[level + 1];
    const i64 ngram = saved[level].ngram;
    const bool is_in_level =
        ngram >= contexts.first_id && ngram < contexts.first_id + contexts.size;
    matches[level] = {.count = saved[level].count & UINT32_MAX,
                      .context_length = saved[level].context_length,
                      .ngram = is_in_level ? ngram : NONE};
    if (is_in_level) {
      model.trie->prefetch_search(level + 1, ngram - contexts.first_id, word);
    }
  }
  model.trie->prefetch_search(0, token.words[-1], word);
}

StepResult Scorer::step(const DecoderState& state, i32 id) {
  require_within(In<i32>(state.latest_words), 0, model.vocab_size);
  const TokenRange token = load_one_token(state.latest_words, id);
  // The network runs while these prefetches are under way.
  prefetch_output(token.words[0]);
  if (num_levels > 0) {
    restore_matches(state.matches, token);
  }

  float* recurrent_state = network_workspace.recurrent_state();
  std::copy_n(state.recurrent_state.data(), state_size(), recurrent_state);
  model.network.compute_hidden(token, network_workspace);
  compute_softmax(token, network_workspace.hidden);
  std::copy_n(recurrent_state, state_size(), state.recurrent_state.data());
  std::copy_n(token.words + 1 - context_size, context_size, state.latest_words.data());

  i64 ngram_length = 1;
  if (num_levels > 0) {
    NgramMatch* row = &matches[num_levels];
    model.trie->look_up(token.words, 1, row);
    mix_in_counts(network_workspace.hidden, row, 1);
    for (i64 level = 0; level < len(state.matches); ++level) {
      state.matches[level] = {row[level].count, row[level].context_length, row[level].ngram};
    }
    for (i64 level = 0; level < num_levels; ++level) {
      ngram_length = row[level].count != 0 ? row[level].context_length + 1 : ngram_length;
    }
  }
  return {final_log_prob(0, id), ngram_length};
}

vector<float> Scorer::advance_network(In<i32> latest_words, Out<float> recurrent_states,
                                      i64 num_rows) {
  require(len(latest_words) == num_rows * context_size);
  require(len(recurrent_states) == num_rows * state_size());
  const i64 dim = model.network.dim;
  vector<float> hidden(num_rows * dim);
  for (i64 row = 0; row < num_rows; ++row) {
    // A hidden vector does not depend on the token that it predicts, so any id will do.
    const TokenRange token =
        load_one_token(latest_words.subspan(row * context_size, context_size), 0);
    float* state = recurrent_states.data() + row * state_size();
    std::copy_n(state, state_size(), network_workspace.recurrent_state());
    model.network.compute_hidden(token, network_workspace);
    std::copy_n(network_workspace.recurrent_state(), state_size(), state);
    std::copy_n(network_workspace.hidden[0], dim, &hidden[row * dim]);
  }
  return hidden;
}

// Whole distributions

// For one history, adds to each word's entry of `count_probs` its probabilities under the count
// components, times their gate weights. Returns ln of the softmax's gate weight.
float Scorer::spread_count_probs(View hidden, In<i32> latest_words, float* count_probs) {
  // The gate weights and the contexts do not depend on the token, so any id will do.
  const NgramMatch* row = look_up_matches(load_one_token(latest_words, 0));
  model.gate.compute_logits(hidden, row, 1, normaliser.use_int8, gate_workspace);

  const GateLayout layout = model.gate_layout;
  const auto logit = [&](i64 component) {
    return double(gate_workspace.learnt_logits[component][0]) + gate_workspace.priors[component][0];
  };
  double max_logit = logit(SOFTMAX_COMPONENT);
  for (i64 component = 1; component < layout.num_components(); ++component) {
    max_logit = max(max_logit, logit(component));
  }
  double total_odds = 0;
  for (i64 component = 0; component < layout.num_components(); ++component) {
    total_odds += std::exp(logit(component) - max_logit);
  }
  const double log_total = max_logit + std::log(total_odds);
  const auto gate_weight = [&](i64 component) { return std::exp(logit(component) - log_total); };

  for (i64 level = 0; level < num_levels; ++level) {
    const NgramMatch& match = row[level];
    if (match.context == NONE || match.num_successors == 0) {
      continue;
    }
    const i64 num_repeats = max<i64>(match.total - match.num_successors, 1);
    const auto prob_per_repeat =
        float(gate_weight(layout.discounted_component(level)) / double(num_repeats));
    const auto prob_per_successor =
        float(gate_weight(layout.uniform_component(level)) / double(match.num_successors));
    model.trie->for_each_successor(match.context, [&](i64 word, i64 count) {
      count_probs[word] += prob_per_repeat * float(count - 1) + prob_per_successor;
    });
  }
  return float(logit(SOFTMAX_COMPONENT) - log_total);
}

void Scorer::compute_distributions(const LinearLayer& output_layer, In<float> hidden,
                                   In<i32> latest_words, Out<float> log_probs) {
  constexpr i64 BATCH_ROWS = 12;  // that share one pass over the output layer
  const i64 vocab_size = model.vocab_size;
  const i64 dim = model.network.dim;
  const i64 num_rows = len(hidden) / dim;
  require(len(latest_words) == num_rows * context_size && len(log_probs) == num_rows * vocab_size);
  if (word_scores.data == nullptr) {
    word_scores = Matrix(BATCH_ROWS + 1, vocab_size);
  }
  float* count_probs = word_scores[BATCH_ROWS];  // It is all zeros between histories.
  const Matrix batch_hidden(BATCH_ROWS, dim);

  for (i64 first = 0; first < num_rows; first += BATCH_ROWS) {
    const i64 batch_size = min(num_rows - first, BATCH_ROWS);
    for (i64 row = 0; row < batch_size; ++row) {
      std::copy_n(&hidden[(first + row) * dim], dim, batch_hidden[row]);
    }
    output_layer.apply(word_scores, batch_hidden, batch_size);

    for (i64 row = 0; row < batch_size; ++row) {
      float* scores = word_scores[row];
      const float top_score = max_score(scores, vocab_size);
      const double scaled_z = sum_exp_precisely(scores, vocab_size, top_score);
      float log_softmax_weight = 0;
      if (num_levels > 0) {
        const In<i32> context = latest_words.subspan((first + row) * context_size, context_size);
        log_softmax_weight = spread_count_probs(batch_hidden.from(row), context, count_probs);
      }
      const auto shift = float(log_softmax_weight - top_score - std::log(scaled_z));
      for (i64 i = 0; i < vocab_size; i += LANES) {
        const Floats log_softmax_term = load(scores + i) + shift;
        const Floats count_terms = load(count_probs + i);
        const Floats log_mixture = log(count_terms + exp(log_softmax_term));
        store(scores + i, if_positive(count_terms, log_mixture, log_softmax_term));
        store(count_probs + i, Floats{});
      }
      std::copy_n(scores, vocab_size, &log_probs[(first + row) * vocab_size]);
    }
  }
}

}  // namespace NCE_ISA
