#include "ngrams/indexing.h"

#include <numeric>

namespace NCE_ISA {

vector<i32> find_extensions(In<i32> level_contexts, In<i32> level_words, i64 num_contexts,
                            In<i32> contexts, In<i32> words) {
  constexpr i64 SIGNAL_PERIOD = 1 << 20;
  require(len(level_contexts) == len(level_words) && len(level_words) <= INT32_MAX);
  require(len(contexts) == len(words) && num_contexts >= 0);
  require_within(level_contexts, 0, num_contexts);
  require_within(contexts, NONE, num_contexts);

  // The successors of the context c are the n-grams from starts[c] up to starts[c + 1].
  vector<i32> starts(num_contexts + 1);
  for (const i32 context : level_contexts) {
    ++starts[context + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  vector<i32> indices(len(words), NONE);
  for (i64 query = 0; query < len(words); ++query) {
    if (query % SIGNAL_PERIOD == SIGNAL_PERIOD - 1) {
      check_signals();
    }
    const i32 context = contexts[query];
    if (context == NONE) {
      continue;
    }
    // A binary search for the last successor whose word is at most the query's. It does not branch
    // on what it reads, so the processor can overlap it with the next search.
    i64 index = starts[context];
    i64 num_left = starts[context + 1] - index;
    while (num_left > 1) {
      const i64 half = num_left / 2;
      index += half & mask_if(level_words[index + half] <= words[query]);
      num_left -= half;
    }
    if (num_left == 1 && level_words[index] == words[query]) {
      indices[query] = i32(index);
    }
  }
  return indices;
}

}  // namespace NCE_ISA
