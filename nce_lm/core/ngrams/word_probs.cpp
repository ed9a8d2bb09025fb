#include "ngrams/word_probs.h"

#include "simd/matrix.h"

namespace NCE_ISA {

vector<float> compute_mean_word_probs(In<float> hidden, In<float> log_zs, In<i64> starts,
                                      In<i32> words, In<float> vectors, In<float> offsets) {
  constexpr i64 PREFETCH_DISTANCE = 8;  // in words
  const i64 num_contexts = len(starts) - 1;
  require(num_contexts > 0 && len(log_zs) >= num_contexts && len(log_zs) % num_contexts == 0);
  const i64 num_histories = len(log_zs) / num_contexts;
  const i64 dim = len(hidden) / len(log_zs);
  require(len(vectors) == len(offsets) * dim && std::ranges::is_sorted(starts));
  require_within(starts, 0, len(words) + 1);
  require_within(words, 0, len(offsets));

  // Each lane is one of the current context's histories. Those of the padding have a weight of 0.
  const Matrix hidden_columns(dim, num_histories);
  AlignedFloats context_log_zs(padded(num_histories));
  AlignedFloats weights(padded(num_histories));
  std::fill_n(weights.begin(), num_histories, 1 / float(num_histories));

  vector<float> probs(len(words));
  for (i64 context = 0; context < num_contexts; ++context) {
    for (i64 history = 0; history < num_histories; ++history) {
      const i64 row = context * num_histories + history;
      context_log_zs[history] = log_zs[row];
      for (i64 unit = 0; unit < dim; ++unit) {
        hidden_columns[unit][history] = hidden[row * dim + unit];
      }
    }
    for (i64 index = starts[context]; index < starts[context + 1]; ++index) {
      const i64 later_word = words[min(index + PREFETCH_DISTANCE, len(words) - 1)];
      prefetch_row(vectors.data() + later_word * dim, dim);
      const i64 word = words[index];
      const float* word_vector = vectors.data() + word * dim;
      Floats sums{};
      for (i64 i = 0; i < num_histories; i += LANES) {
        Floats log_probs = offsets[word] - load(&context_log_zs[i]);
        for (i64 unit = 0; unit < dim; ++unit) {
          log_probs += load(hidden_columns[unit] + i) * word_vector[unit];
        }
        sums += exp(minimum(log_probs, 0)) * load(&weights[i]);
      }
      probs[index] = reduce_sum(sums);
    }
  }
  return probs;
}

}  // namespace NCE_ISA
