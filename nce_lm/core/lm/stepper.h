// Scores one word at a time for a decoder, which keeps each hypothesis's state as plain bytes.
#pragma once

#include "lm/scorer.h"

namespace NCE_ISA {

// A state's bytes are the fields of a `DecoderState`, and then an eight-byte tag that identifies
// the model. Python can hash and compare them, and equal states give equal scores.
class Stepper {
 public:
  Stepper(const Normaliser& normaliser, u64 model_tag)
      : scorer(normaliser),
        end_id(normaliser.model.end_id),
        num_saved_matches(max<i64>(normaliser.model.gate_layout.num_levels - 1, 0)) {
    start.resize(scorer.state_size() * sizeof(float) + scorer.context_size * sizeof(i32) +
                 num_saved_matches * sizeof(SavedMatch) + TAG_BYTES);
    std::ranges::fill(view_state(start).latest_words, i32(end_id));
    std::memcpy(&start[start.size() - TAG_BYTES], &model_tag, TAG_BYTES);
  }

  // Returns the state at the start of a line.
  In<u8> start_state() const { return start; }
  // Returns the state after the latest `step`.
  In<u8> next_state() const { return next; }

  // Whether the bytes are a state of this model.
  bool is_state_of_this_model(In<u8> state) const {
    return state.size() == start.size() &&
           std::ranges::equal(state.last(TAG_BYTES), start_state().last(TAG_BYTES));
  }

  // Scores a word after `state`, and sets `next_state`. After a line end, that is the start state.
  StepResult step(In<u8> state, i32 id) {
    require(is_state_of_this_model(state));
    next.assign(state.begin(), state.end());
    const StepResult result = scorer.step(view_state(next), id);
    if (id == end_id) {
      next = start;
    }
    return result;
  }

 private:
  static constexpr size_t TAG_BYTES = sizeof(u64);

  DecoderState view_state(vector<u8>& bytes) const {
    auto* recurrent_state = reinterpret_cast<float*>(bytes.data());
    auto* latest_words = reinterpret_cast<i32*>(recurrent_state + scorer.state_size());
    auto* matches = reinterpret_cast<SavedMatch*>(latest_words + scorer.context_size);
    return {.recurrent_state = Out<float>(recurrent_state, scorer.state_size()),
            .latest_words = Out<i32>(latest_words, scorer.context_size),
            .matches = Out<SavedMatch>(matches, num_saved_matches)};
  }

  Scorer scorer;
  i64 end_id;
  i64 num_saved_matches;
  vector<u8> start;
  vector<u8> next;
};

}  // namespace NCE_ISA
