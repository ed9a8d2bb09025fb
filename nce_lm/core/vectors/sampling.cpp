#include "vectors/sampling.h"

namespace NCE_ISA {
namespace {

// Knuth's linear congruential generator. Only the high bits of its state are used.
struct Random {
  u64 state;

  u64 next_bits(i64 num_bits) {
    constexpr u64 INCREMENT = 1442695040888963407;
    state = state * LCG_MULTIPLIER + INCREMENT;
    return state >> (64 - num_bits);
  }
  double next_fraction() { return double(next_bits(52)) * 0x1p-52; }
};

}  // namespace

std::tuple<vector<i32>, vector<i32>> sample_words_and_noise(In<i32> corpus, In<i64> spans, i64 seed,
                                                            i64 end_id, i64 draws_per_block,
                                                            In<i32> keep_probs,
                                                            In<double> thresholds,
                                                            In<i32> aliases) {
  constexpr i64 KEEP_PROB_BITS = 30;
  require_within(spans, 0, len(corpus) + 1);
  require(len(thresholds) == len(aliases) && !aliases.empty() && draws_per_block > 0);
  Random random{u64(seed)};

  vector<i32> words;
  for (i64 i = 0; i + 1 < len(spans); i += 2) {
    const In<i32> text = corpus.subspan(spans[i], max<i64>(spans[i + 1] - spans[i], 0));
    require_within(text, 0, len(keep_probs));
    i64 num_kept = len(words);
    words.resize(num_kept + len(text) + 1);
    for (const i32 word : text) {
      // The word is always written, and kept only if the draw says so. That saves a branch.
      words[num_kept] = word;
      num_kept += i64{i64(random.next_bits(KEEP_PROB_BITS)) < keep_probs[word]};
    }
    words[num_kept] = i32(end_id);
    words.resize(num_kept + 1);
  }

  vector<i32> noise(ceil_div(len(words), BLOCK_WORDS) * draws_per_block);
  for (i32& word : noise) {
    const double point = random.next_fraction() * double(len(aliases));
    const auto cell = i64(point);
    word = point < thresholds[cell] ? i32(cell) : aliases[cell];
  }
  return {std::move(words), std::move(noise)};
}

}  // namespace NCE_ISA
