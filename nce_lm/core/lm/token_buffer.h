// Copies token ids into the form in which the network and the counts read them.
#pragma once

#include "lm/model.h"

namespace NCE_ISA {

// Holds some tokens, after the words that precede them. Each call replaces the last one's tokens.
class TokenBuffer {
 public:
  TokenBuffer(const Model& model, i64 max_tokens)
      : model(model),
        num_earlier(model.context_size() + 1),
        words(num_earlier + max_tokens),
        starts_history(words.size()) {}

  // Loads `count` tokens of `ids`, from `first` on. An unknown word becomes <unk>, and whatever
  // lies before the start of `ids` is a line end. If `history_start` is NONE, each line is a
  // history of its own. Otherwise there is one history, which starts at that index.
  TokenRange load(In<i32> ids, i64 first, i64 count, i64 history_start) {
    const auto end_id = i32(model.end_id);
    const i64 size = num_earlier + count;
    const i64 num_before_text = max<i64>(num_earlier - first, 0);
    const In<i32> source =
        ids.subspan(first - num_earlier + num_before_text, size - num_before_text);
    require_within(source, INT32_MIN, model.vocab_size);
    const auto after_line_ends = std::fill_n(words.begin(), num_before_text, end_id);
    std::ranges::replace_copy_if(
        source, after_line_ends, [](i32 id) { return id < 0; }, i32(model.unk_id));

    if (history_start == NONE) {
      std::transform(words.begin(), words.begin() + size - 1, starts_history.begin() + 1,
                     [end_id](i32 previous_word) { return u8{previous_word == end_id}; });
    } else {
      std::fill_n(starts_history.begin(), size, 0);
      const i64 index = history_start - first + num_earlier;
      if (index >= 0 && index < size) {
        starts_history[index] = 1;
      }
    }
    return {&words[num_earlier], &starts_history[num_earlier], count};
  }

  // Loads a stand-in for whichever token follows a history's latest words, of which there
  // are at least `Model::context_size`. It serves for all the work that depends only on the
  // history.
  TokenRange load_next(In<i32> latest_words) {
    TokenRange token = load(latest_words, len(latest_words), 0, NONE);
    words[num_earlier] = 0;
    starts_history[num_earlier] = u8{words[num_earlier - 1] == model.end_id};
    token.size = 1;
    return token;
  }

 private:
  const Model& model;
  i64 num_earlier;
  vector<i32> words;
  vector<u8> starts_history;
};

}  // namespace NCE_ISA
