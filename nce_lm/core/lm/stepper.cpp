#include "lm/stepper.h"

namespace NCE_ISA {
namespace {

// There are 2 to this power of histories. That is several times the hypotheses of a usual beam.
constexpr i64 HISTORY_BITS = 9;

// One number, with the padding that a function on rows needs.
using PaddedFloat = std::array<float, LANES>;

// Hashes the end of a state's recurrent part, and its words. That tells most states apart.
u64 hash_state(In<u8> state) {
  constexpr i64 MAX_HASHED_BYTES = 48;
  u64 hash = 0;
  for (i64 i = max<i64>(len(state) - MAX_HASHED_BYTES, 0); i + 8 <= len(state); i += 8) {
    hash = (hash ^ load_u64(&state[i])) * HASH_MULTIPLIER;
  }
  return hash;
}

}  // namespace

Stepper::History::History(const Model& model)
    : hidden(1, model.network.dim), mixture_weights(model.gate_layout.num_components(), 1) {}

Stepper::Stepper(const Normaliser& normaliser, const HashIndex* index, u64 model_tag)
    : normaliser(normaliser),
      model(normaliser.model),
      model_tag(model_tag),
      start(model.network.state_size() * sizeof(float) + model.context_size() * sizeof(i32) +
            TAG_BYTES),
      histories(1 << HISTORY_BITS),
      tokens(model, 1),
      network_workspace(model.network, normaliser.use_int8),
      log_z_estimator(normaliser),
      gate_workspace(model.gate),
      counts(model.gate_layout.num_levels, 1),
      output_vector(1, model.network.dim) {
  std::ranges::fill(latest_words_of(start), i32(model.end_id));
  std::memcpy(&start[start.size() - TAG_BYTES], &model_tag, TAG_BYTES);
  if (model.trie != nullptr) {
    count_reader.emplace(*model.trie, index);
  }
}

inline Out<i32> Stepper::latest_words_of(vector<u8>& state) const {
  u8* words = &state[model.network.state_size() * sizeof(float)];
  return {reinterpret_cast<i32*>(words), size_t(model.context_size())};
}

void Stepper::start_step(In<u8> state, i32 id) {
  require(is_state_of_this_model(state) && id < model.vocab_size);
  const i32 word = id < 0 ? i32(model.unk_id) : id;
  latest_id = id;
  latest_word = word;
  model.prefetch_outputs({&word, 1});
  const History& history = find_history(state);
  if (count_reader) {
    count_reader->prefetch_word(history.contexts, word);
  }

  if (word == model.end_id) {
    next = start;
  } else {
    next = history.next_state;
    latest_words_of(next).back() = word;
  }
}

StepResult Stepper::finish_step() {
  const History& history = *latest_history;
  const In<i32> words(&latest_word, 1);
  PaddedFloat log_prob;
  PaddedFloat log_z;
  fill(log_z.data(), 1, history.log_z);
  model.score_words(words, history.hidden, output_vector, log_prob.data());
  normaliser.normalise(words, log_prob.data(), log_z.data());
  StepResult result{.ngram_length = 1};
  if (count_reader) {
    count_reader->count_word(history.contexts, latest_word, counts.ngram_counts);
    PaddedFloat posterior;
    model.gate.mix(history.mixture_weights, counts.ngram_counts, 1, log_prob.data(),
                   posterior.data());
    result.ngram_length = longest_ngram_length(history);
  }
  normaliser.finish_log_probs({&latest_id, 1}, log_prob.data(), &result.log_prob);
  return result;
}

inline i64 Stepper::longest_ngram_length(const History& history) const {
  i64 length = 1;
  for (i64 level = 0; level < counts.num_levels; ++level) {
    const i64 found_mask = mask_if(counts.ngram_counts[level][0] > 0);
    length = max(length, (history.contexts.lengths[level] + 1) & found_mask);
  }
  return length;
}

inline const Stepper::History& Stepper::find_history(In<u8> state) {
  if (latest_history != nullptr && std::ranges::equal(state, In<u8>(latest_history->state))) {
    return *latest_history;
  }
  std::unique_ptr<History>& history = histories[hash_state(state) >> (64 - HISTORY_BITS)];
  if (history == nullptr) {
    history = std::make_unique<History>(model);
  }
  if (!std::ranges::equal(state, In<u8>(history->state))) {
    compute_history(state, *history);
  }
  latest_history = history.get();
  return *history;
}

void Stepper::compute_history(In<u8> state, History& history) {
  history.state.clear();
  history.next_state.assign(state.begin(), state.end());
  const Out<i32> latest_words = latest_words_of(history.next_state);
  require_within(In<i32>(latest_words), 0, model.vocab_size);
  const TokenRange token = tokens.load_next(latest_words);
  std::shift_left(latest_words.begin(), latest_words.end(), 1);

  auto* recurrent_state = reinterpret_cast<float*>(history.next_state.data());
  model.network.advance(token, recurrent_state, network_workspace);
  copy(history.hidden[0], network_workspace.hidden[0], model.network.padded_dim);

  PaddedFloat log_z{};
  log_z_estimator.estimate(network_workspace.hidden, 1, log_z.data());
  history.log_z = log_z[0];
  if (count_reader) {
    count_reader->find_contexts(token.words, history.contexts, counts);
    model.gate.compute_weights(history.hidden, counts, 1, normaliser.use_int8, gate_workspace,
                               history.mixture_weights);
  }
  history.state.assign(state.begin(), state.end());
}

}  // namespace NCE_ISA
