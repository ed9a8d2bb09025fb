#include "lm/predictor.h"

#include <cmath>
#include <numeric>

namespace NCE_ISA {
namespace {

constexpr i64 BATCH_ROWS = 12;  // the histories that share one pass over the output layer
// Sums over the vocabulary are taken in blocks, or rounding would lose the rare words.
constexpr i64 SUM_BLOCK = 512;
// A context with fewer successors is summed again more quickly than it would be found in a cache.
constexpr i64 MIN_CACHED_SUCCESSORS = 32;

// Returns Σ exp(score - shift) for each block of the scores.
vector<double> sum_exp_blocks(const float* scores, i64 count, float shift) {
  vector<double> sums;
  sums.reserve(ceil_div(count, SUM_BLOCK));
  for (i64 first = 0; first < count; first += SUM_BLOCK) {
    sums.push_back(sum_exp(scores + first, min(count - first, SUM_BLOCK), shift));
  }
  return sums;
}

// Returns the index of the weight in which `position` falls, if the weights are laid end to end,
// and makes `position` relative to its start. Rounding may put it past the last, which then serves.
template <class Number> i64 locate_position(In<Number> weights, double& position) {
  i64 index = 0;
  while (index + 1 < len(weights) && position >= weights[index]) {
    position -= weights[index];
    ++index;
  }
  return index;
}

// Returns a word drawn from the softmax of the scores, or NONE if they are not finite.
i32 sample_softmax(const float* scores, i64 vocab_size, double uniform) {
  const float top_score = max_score(scores, vocab_size);
  const vector<double> block_sums = sum_exp_blocks(scores, vocab_size, top_score);
  double position = uniform * std::reduce(block_sums.begin(), block_sums.end());
  if (!std::isfinite(position)) {
    return NONE;
  }
  const i64 first = SUM_BLOCK * locate_position<double>(block_sums, position);
  const i64 size = min(vocab_size - first, SUM_BLOCK);
  std::array<float, SUM_BLOCK> weights;
  for (i64 i = 0; i < size; i += LANES) {
    store(&weights[i], exp(load(scores + first + i) - top_score));
  }
  return i32(first + locate_position(In<float>(weights.data(), size), position));
}

// Returns 1 for each word whose flag is as wanted, and 0 for the others.
vector<float> make_indicators(In<u8> flags, bool wanted) {
  vector<float> indicators(flags.size());
  for (i64 word = 0; word < len(flags); ++word) {
    indicators[word] = float((flags[word] != 0) == wanted);
  }
  return indicators;
}

vector<i64> all_rows(i64 count) {
  vector<i64> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

}  // namespace

WordSet::PartialSum::PartialSum(const Model& model, In<u8> is_member, bool is_of_members)
    : indicators(make_indicators(is_member, is_of_members)),
      normaliser(model, {}, {}, indicators, NAN, false, false),  // They serve as a shortlist.
      estimator(normaliser),
      log_sums(CHUNK_SIZE) {
  estimator.keep_all_word_vectors();
}

WordSet::WordSet(const Model& model, In<u8> is_member)
    : dim(model.network.dim),
      members(model, is_member, true),
      others(model, is_member, false),
      chunk_hidden(CHUNK_SIZE, dim) {
  require(len(is_member) == model.vocab_size);
}

vector<double> WordSet::compute_softmax_probs(In<float> hidden) {
  vector<double> probs(len(hidden) / dim);
  for (i64 first = 0; first < len(probs); first += CHUNK_SIZE) {
    const i64 chunk_size = min(len(probs) - first, CHUNK_SIZE);
    for (i64 i = 0; i < chunk_size; ++i) {
      std::copy_n(&hidden[(first + i) * dim], dim, chunk_hidden[i]);
    }
    members.estimator.estimate(chunk_hidden, chunk_size, members.log_sums.data());
    others.estimator.estimate(chunk_hidden, chunk_size, others.log_sums.data());
    for (i64 i = 0; i < chunk_size; ++i) {
      const double log_odds_against = double{others.log_sums[i]} - members.log_sums[i];
      probs[first + i] = 1 / (1 + std::exp(log_odds_against));
    }
  }
  return probs;
}

WordSet::Successors WordSet::sum_successors(const Trie& trie, const NgramMatch& match) {
  const bool is_large = match.num_successors >= MIN_CACHED_SUCCESSORS;
  if (is_large && large_contexts.contains(match.context)) {
    return large_contexts[match.context];
  }
  Successors sums;
  trie.for_each_successor(match.context, [&](i64 word, i64 count) {
    sums.num_words += members.indicators[word];
    sums.repeats += members.indicators[word] * double(count - 1);
  });
  if (is_large) {
    large_contexts[match.context] = sums;
  }
  return sums;
}

NextWordPredictor::NextWordPredictor(const Model& model, const LinearLayer& output_layer)
    : model(model),
      output_layer(output_layer),
      tokens(model, 1),
      gate_workspace(model.gate),
      cache(model.cache_settings),
      evidence(model.gate_layout, 1),
      mixture_weights(model.gate_layout.num_components(), 1),
      batch_hidden(BATCH_ROWS + 1, model.network.dim),
      batch_scores(Matrix::with_odd_stride(BATCH_ROWS, model.vocab_size)),
      observed_probs(padded(model.vocab_size)) {
  if (model.trie != nullptr) {
    count_reader.emplace(*model.trie, nullptr);  // Only the trie can list successors.
  }
}

i64 NextWordPredictor::count_histories(const Histories& histories) const {
  const i64 count = len(histories.hidden) / model.network.dim;
  require(len(histories.latest_words) >= count * model.context_size());
  require(count == 0 || len(histories.latest_words) % count == 0);
  return count;
}

// Calls `visit(row, scores)` with the scores of all the words, for each of those histories.
template <class Visit>
void NextWordPredictor::for_each_softmax(const Histories& histories, In<i64> rows, Visit visit) {
  const i64 dim = model.network.dim;
  for (i64 first = 0; first < len(rows); first += BATCH_ROWS) {
    const i64 batch_size = min(len(rows) - first, BATCH_ROWS);
    for (i64 i = 0; i < batch_size; ++i) {
      std::copy_n(&histories.hidden[rows[first + i] * dim], dim, batch_hidden[i]);
    }
    output_layer.apply(batch_scores, batch_hidden, batch_size);
    for (i64 i = 0; i < batch_size; ++i) {
      visit(rows[first + i], batch_scores[i]);
    }
  }
}

// Sets `mixture_weights` for one history, and returns its matches, which name its contexts. Without
// counts there are no levels, and ln of the softmax's weight stays 0.
const NgramMatch* NextWordPredictor::weigh_components(const Histories& histories, i64 row) {
  if (!count_reader) {
    return nullptr;
  }
  const i64 num_words = len(histories.latest_words) / count_histories(histories);
  const In<i32> latest_words = histories.latest_words.subspan(row * num_words, num_words);
  cache.read_history(latest_words, evidence.cache);
  const TokenRange token = tokens.load_next(latest_words);
  const NgramMatch* matches = count_reader->match_in_trie(token.words, 1);
  for (i64 level = 0; level < model.gate_layout.num_levels; ++level) {
    evidence.counts.set_match(level, 0, matches[level]);
  }
  const View hidden = batch_hidden.from(BATCH_ROWS);
  std::copy_n(&histories.hidden[row * model.network.dim], model.network.dim, hidden[0]);
  model.gate.compute_weights(hidden, evidence, 1, false, gate_workspace, mixture_weights);
  return matches;
}

inline float NextWordPredictor::prob_per_repeat(i64 level) const {
  return mixture_weights[model.gate_layout.discounted_component(level)][0];
}

inline float NextWordPredictor::prob_per_successor(i64 level) const {
  return mixture_weights[model.gate_layout.uniform_component(level)][0];
}

// Calls `visit(word, prob)` for each part of the probability that the history cache gives out.
template <class Visit> void NextWordPredictor::for_each_cached_vote(Visit visit) const {
  const GateLayout layout = model.gate_layout;
  if (layout.has_cache) {
    cache.for_each_vote(mixture_weights[layout.cached_word_component()][0],
                        mixture_weights[layout.cached_phrase_component()][0], visit);
  }
}

void NextWordPredictor::compute_distributions(const Histories& histories, Out<float> log_probs) {
  const i64 vocab_size = model.vocab_size;
  const i64 num_rows = count_histories(histories);
  require(len(log_probs) == num_rows * vocab_size);
  for_each_softmax(histories, all_rows(num_rows), [&](i64 row, float* scores) {
    const NgramMatch* matches = weigh_components(histories, row);
    for (i64 level = 0; level < model.gate_layout.num_levels; ++level) {
      if (matches[level].num_successors > 0) {
        const float per_repeat = prob_per_repeat(level);
        const float per_successor = prob_per_successor(level);
        model.trie->for_each_successor(matches[level].context, [&](i64 word, i64 count) {
          observed_probs[word] += per_repeat * float(count - 1) + per_successor;
        });
      }
    }
    for_each_cached_vote([&](i32 word, float prob) { observed_probs[word] += prob; });

    const float top_score = max_score(scores, vocab_size);
    const vector<double> block_sums = sum_exp_blocks(scores, vocab_size, top_score);
    const double log_z = top_score + std::log(std::reduce(block_sums.begin(), block_sums.end()));
    const auto shift = float(log_softmax_weight() - log_z);
    for (i64 i = 0; i < vocab_size; i += LANES) {
      store(scores + i, add_terms(load(scores + i) + shift, load(&observed_probs[i])).log_prob);
      store(&observed_probs[i], Floats{});
    }
    std::copy_n(scores, vocab_size, &log_probs[row * vocab_size]);
  });
}

vector<double> NextWordPredictor::compute_set_log_probs(const Histories& histories, WordSet& set) {
  require(&set.model() == &model);
  vector<double> log_probs(count_histories(histories));
  const vector<double> softmax_probs = set.compute_softmax_probs(histories.hidden);
  for (i64 row = 0; row < len(log_probs); ++row) {
    const NgramMatch* matches = weigh_components(histories, row);
    double prob = std::exp(double{log_softmax_weight()}) * softmax_probs[row];
    for (i64 level = 0; level < model.gate_layout.num_levels; ++level) {
      if (matches[level].num_successors > 0) {
        const WordSet::Successors sums = set.sum_successors(*model.trie, matches[level]);
        prob += prob_per_repeat(level) * sums.repeats + prob_per_successor(level) * sums.num_words;
      }
    }
    for_each_cached_vote([&](i32 word, float vote) { prob += set.contains(word) ? vote : 0; });
    log_probs[row] = std::log(prob);
  }
  return log_probs;
}

// The components lie end to end from 0 to 1, with the softmax last. If `uniform` falls in one of
// the others, this returns the word there. Otherwise it returns NONE, and rescales `uniform` to
// say where it falls within the softmax.
i32 NextWordPredictor::sample_observed(const NgramMatch* matches, double& uniform) const {
  double start = 0;
  for (i64 level = 0; level < model.gate_layout.num_levels; ++level) {
    const NgramMatch& match = matches[level];
    const double per_repeat = prob_per_repeat(level);
    const double discounted_weight = per_repeat * double(match.total - match.num_successors);
    if (uniform < start + discounted_weight) {
      return model.trie->successor_at_repeat(match, (uniform - start) / per_repeat);
    }
    start += discounted_weight;
    const double per_successor = prob_per_successor(level);
    const double uniform_weight = per_successor * double(match.num_successors);
    if (uniform < start + uniform_weight) {
      return model.trie->successor_at(match, (uniform - start) / per_successor);
    }
    start += uniform_weight;
  }
  i32 cached_word = NONE;
  for_each_cached_vote([&](i32 word, float prob) {
    if (start <= uniform) {
      cached_word = word;
    }
    start += prob;
  });
  if (uniform < start) {
    return cached_word;
  }
  uniform = (uniform - start) / (1 - start);
  return NONE;
}

vector<i32> NextWordPredictor::sample(const Histories& histories, In<double> uniforms) {
  require(len(uniforms) == count_histories(histories));
  require(std::ranges::all_of(uniforms, [](double number) { return number >= 0 && number < 1; }));
  vector<double> positions(uniforms.begin(), uniforms.end());
  vector<i32> words(uniforms.size());
  vector<i64> softmax_rows;
  for (i64 row = 0; row < len(words); ++row) {
    words[row] = sample_observed(weigh_components(histories, row), positions[row]);
    if (words[row] == NONE) {
      softmax_rows.push_back(row);
    }
  }
  for_each_softmax(histories, softmax_rows, [&](i64 row, const float* scores) {
    words[row] = sample_softmax(scores, model.vocab_size, positions[row]);
  });
  return words;
}

vector<float> NetworkStepper::advance(In<i32> latest_words, Out<float> recurrent_states,
                                      i64 num_rows) {
  const i64 context_size = model.context_size();
  const i64 state_size = model.network.state_size();
  const i64 dim = model.network.dim;
  require(len(latest_words) == num_rows * context_size);
  require(len(recurrent_states) == num_rows * state_size);
  vector<float> hidden(num_rows * dim);
  for (i64 row = 0; row < num_rows; ++row) {
    const TokenRange token =
        tokens.load_next(latest_words.subspan(row * context_size, context_size));
    model.network.advance(token, recurrent_states.data() + row * state_size, workspace);
    std::copy_n(workspace.hidden[0], dim, &hidden[row * dim]);
  }
  return hidden;
}

}  // namespace NCE_ISA
