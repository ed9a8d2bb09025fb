#include "lm/noise_sampler.h"

#include <array>

namespace NCE_ISA {
namespace {

// This many binary searches take their steps together, so that their waits for memory overlap.
constexpr i64 SEARCH_GROUP_SIZE = 32;

// Returns a counter's random bits. This is the SplitMix64 generator of Steele, Lea and Flood.
inline u64 random_bits(u64 counter) {
  u64 bits = counter * HASH_MULTIPLIER;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// Returns a counter's random number in [0, 1).
inline double random_fraction(u64 counter) {
  return double(i64(random_bits(counter) >> 11)) * 0x1p-53;
}

// For each of `count` keys, finds the last of the sorted values that is not above the key, or else
// the first value. It writes their indices. There must be at least one value.
template <class T> void search_group(In<T> values, const T* keys, i64 count, i64* indices) {
  std::fill_n(indices, count, 0);
  for (i64 size = len(values); size > 1; size -= size / 2) {
    const i64 half = size / 2;
    for (i64 i = 0; i < count; ++i) {
      indices[i] += half & mask_if(values[indices[i] + half] <= keys[i]);
    }
  }
}

// The bigrams that start with one word.
struct Bigrams {
  In<i32> second_words;
  In<double> masses_before;
  double total_mass = 0;
};

inline Bigrams find_bigrams(const NoiseSampler& sampler, i64 first_word) {
  if (sampler.first_bigrams.empty()) {
    return {};
  }
  const i64 first = sampler.first_bigrams[first_word];
  const i64 end = sampler.first_bigrams[first_word + 1];
  return {.second_words = sampler.second_words.subspan(first, end - first),
          .masses_before = sampler.masses_before.subspan(first, end - first + 1),
          .total_mass = sampler.masses_before[end] - sampler.masses_before[first]};
}

// Replaces each of a group of words, with the probability `total_mass`, by a bigram's second word.
inline void draw_from_bigrams(const Bigrams& bigrams, u64 first_counter, Out<i32> words) {
  std::array<double, SEARCH_GROUP_SIZE> points{};
  std::array<i64, SEARCH_GROUP_SIZE> places{};  // in `words`
  i64 num_points = 0;
  for (i64 place = 0; place < len(words); ++place) {
    // The counter's complement gives a number that is independent of the base draw's.
    const double fraction = random_fraction(~(first_counter + place));
    // A point is always written, and kept only if it falls within the masses. That saves a branch.
    points[num_points] = bigrams.masses_before[0] + fraction;
    places[num_points] = place;
    num_points += i64{fraction < bigrams.total_mass};
  }
  std::array<i64, SEARCH_GROUP_SIZE> indices{};
  const In<double> mass_starts = bigrams.masses_before.first(bigrams.second_words.size());
  search_group(mass_starts, points.data(), num_points, indices.data());
  for (i64 i = 0; i < num_points; ++i) {
    words[places[i]] = bigrams.second_words[indices[i]];
  }
}

// Adds to `probs` the mass of each of a group of words, if it has one.
inline void add_bigram_masses(const Bigrams& bigrams, In<i32> words, float* probs) {
  std::array<i64, SEARCH_GROUP_SIZE> indices{};
  search_group(bigrams.second_words, words.data(), len(words), indices.data());
  for (i64 i = 0; i < len(words); ++i) {
    const i64 index = indices[i];
    // If the word has no bigram, this takes an empty range, which saves a branch.
    const i64 end = index + i64{bigrams.second_words[index] == words[i]};
    probs[i] += float(bigrams.masses_before[end] - bigrams.masses_before[index]);
  }
}

}  // namespace

void NoiseSampler::check() const {
  const i64 vocab_size = len(base_probs);
  require(vocab_size > 0 && len(keep_probs) == vocab_size && len(aliases) == vocab_size);
  require_within(aliases, 0, vocab_size);
  if (first_bigrams.empty()) {
    return;
  }
  require(len(first_bigrams) == vocab_size + 1 && std::ranges::is_sorted(first_bigrams));
  require(len(masses_before) == len(second_words) + 1);
  require_within(first_bigrams, 0, len(masses_before));
  require_within(second_words, 0, vocab_size);
}

void NoiseSampler::draw(u64 first_counter, i64 previous_word, Out<i32> words) const {
  for (i64 i = 0; i < len(words); ++i) {
    // By the alias method, a point's whole part picks a word, and its fraction may swap that word.
    const double point = random_fraction(first_counter + i) * double(len(base_probs));
    const auto cell = i64(point);
    const bool is_swapped = point - double(cell) >= keep_probs[cell];
    words[i] = i32(cell + ((aliases[cell] - cell) & mask_if(is_swapped)));
  }
  const Bigrams bigrams = find_bigrams(*this, previous_word);
  if (bigrams.second_words.empty()) {
    return;
  }
  for (i64 first = 0; first < len(words); first += SEARCH_GROUP_SIZE) {
    const i64 count = min(len(words) - first, SEARCH_GROUP_SIZE);
    draw_from_bigrams(bigrams, first_counter + first, words.subspan(first, count));
  }
}

void NoiseSampler::compute_probs(i64 previous_word, In<i32> words, float* probs) const {
  const Bigrams bigrams = find_bigrams(*this, previous_word);
  const auto base_weight = float(1 - bigrams.total_mass);
  for (i64 i = 0; i < len(words); ++i) {
    probs[i] = base_weight * base_probs[words[i]];
  }
  if (bigrams.second_words.empty()) {
    return;
  }
  for (i64 first = 0; first < len(words); first += SEARCH_GROUP_SIZE) {
    const i64 count = min(len(words) - first, SEARCH_GROUP_SIZE);
    add_bigram_masses(bigrams, words.subspan(first, count), probs + first);
  }
}

}  // namespace NCE_ISA
