#include "lm/stepper.h"

namespace NCE_ISA {
namespace {

// There are 2 to this power of histories. That is several times the hypotheses of a usual beam.
constexpr i64 HISTORY_BITS = 9;

// One number, with the padding that a function on rows needs.
using PaddedFloat = std::array<float, LANES>;

// Hashes the start of a state's recurrent part, and its last words. That tells most states apart.
u64 hash_state(In<u8> state) {
  constexpr i64 MAX_BYTES_AT_END = 40;
  u64 hash = load_u64(state.data()) * HASH_MULTIPLIER;
  for (i64 i = max<i64>(len(state) - MAX_BYTES_AT_END, 0); i + 8 <= len(state); i += 8) {
    hash = (hash ^ load_u64(&state[i])) * HASH_MULTIPLIER;
  }
  return hash;
}

}  // namespace

Stepper::History::History(const Model& model)
    : hidden(1, model.network.dim),
      mixture_weights(model.gate_layout.num_components(), 1),
      cache(model.cache_settings) {}

Stepper::Stepper(const Normaliser& normaliser, const HashIndex* index, u64 model_tag)
    : normaliser(normaliser),
      model(normaliser.model),
      model_tag(model_tag),
      start(model.network.state_size() * sizeof(float) + model.context_size() * sizeof(i32) +
            TAG_BYTES),
      max_state_bytes(len(start) +
                      max<i64>(model.cache_settings.capacity - model.context_size(), 0) *
                          i64{sizeof(i32)}),
      histories(1 << HISTORY_BITS),
      tokens(model, 1),
      network_workspace(model.network, normaliser.use_int8),
      log_z_estimator(normaliser),
      gate_workspace(model.gate),
      evidence(model.gate_layout, 1),
      output_vector(1, model.network.dim) {
  std::ranges::fill(latest_words_of(start), i32(model.end_id));
  std::memcpy(&start[start.size() - TAG_BYTES], &model_tag, TAG_BYTES);
  if (model.trie != nullptr) {
    count_reader.emplace(*model.trie, index);
  }
}

inline Out<i32> Stepper::latest_words_of(vector<u8>& state) const {
  const size_t recurrent_bytes = model.network.state_size() * sizeof(float);
  const size_t num_words = (state.size() - recurrent_bytes - TAG_BYTES) / sizeof(i32);
  return {reinterpret_cast<i32*>(&state[recurrent_bytes]), num_words};
}

// Makes a place for the next word, by dropping the oldest, or by growing if the cache needs that.
inline void Stepper::make_room_for_word(vector<u8>& state) const {
  const Out<i32> words = latest_words_of(state);
  if (words.front() != model.end_id && len(state) < max_state_bytes) {
    state.insert(state.end() - TAG_BYTES, sizeof(i32), 0);
  } else {
    std::shift_left(words.begin(), words.end(), 1);
  }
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
    count_reader->count_word(history.contexts, latest_word, evidence.counts.ngram_counts);
    if (model.gate_layout.has_cache) {
      history.cache.describe_word(latest_word, evidence.cache);
    }
    PaddedFloat posterior;
    model.gate.mix(history.mixture_weights, evidence, 1, log_prob.data(), posterior.data());
    result.ngram_length = longest_ngram_length(history);
  }
  normaliser.finish_log_probs({&latest_id, 1}, log_prob.data(), &result.log_prob);
  return result;
}

inline i64 Stepper::longest_ngram_length(const History& history) const {
  const TokenCounts& counts = evidence.counts;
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
  if (model.gate_layout.has_cache) {
    history.cache.read_history(latest_words, evidence.cache);
  }
  make_room_for_word(history.next_state);

  auto* recurrent_state = reinterpret_cast<float*>(history.next_state.data());
  model.network.advance(token, recurrent_state, network_workspace);
  copy(history.hidden[0], network_workspace.hidden[0], model.network.padded_dim);

  PaddedFloat log_z{};
  log_z_estimator.estimate(network_workspace.hidden, 1, log_z.data());
  history.log_z = log_z[0];
  if (count_reader) {
    count_reader->find_contexts(token.words, history.contexts, evidence.counts);
    model.gate.compute_weights(history.hidden, evidence, 1, normaliser.use_int8, gate_workspace,
                               history.mixture_weights);
  }
  history.state.assign(state.begin(), state.end());
}

}  // namespace NCE_ISA
