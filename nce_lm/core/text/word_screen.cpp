#include "text/word_screen.h"

namespace NCE_ISA {
namespace {

constexpr i64 GRAM_BYTES = 4;
constexpr i64 GRAM_STEP = 2;  // the bytes between the 4-grams that are looked at
constexpr i64 GRAM_HASH_BITS = 20;

u32 hash_gram(const u8* gram) {
  u32 bytes = 0;
  std::memcpy(&bytes, gram, GRAM_BYTES);
  return (bytes * 0x9E3779B1U) >> (32 - GRAM_HASH_BITS);
}

}  // namespace

WordScreen::WordScreen(In<u8> sample) : familiar_bits((1 << GRAM_HASH_BITS) / 64) {
  vector<u64> seen_bits(familiar_bits.size());
  i64 bytes_since_digit = 0;
  for (i64 last = 0; last < len(sample); ++last) {
    const bool is_digit = sample[last] >= '0' && sample[last] <= '9';
    bytes_since_digit = is_digit ? 0 : bytes_since_digit + 1;
    if (bytes_since_digit >= GRAM_BYTES) {
      const u32 hash = hash_gram(&sample[last + 1 - GRAM_BYTES]);
      const u64 bit = u64{1} << (hash % 64);
      familiar_bits[hash / 64] |= seen_bits[hash / 64] & bit;
      seen_bits[hash / 64] |= bit;
    }
  }
}

inline bool WordScreen::is_familiar(const u8* gram) const {
  const u32 hash = hash_gram(gram);
  return ((familiar_bits[hash / 64] >> (hash % 64)) & 1) != 0;
}

vector<i64> WordScreen::find_odd_words(In<u8> text) const {
  require(text.empty() || text.back() == '\n');
  vector<i64> bounds;
  // Picks the words from the one that has the byte `first` to the one that has the byte `last`. A
  // blank belongs to the word before it.
  const auto pick_words = [&](i64 first, i64 last) {
    const i64 picked_until = bounds.empty() ? -1 : bounds.back();
    if (last <= picked_until) {
      return;
    }
    while (first > picked_until + 1 && text[first - 1] > ' ') {
      --first;
    }
    while (text[last] > ' ') {
      ++last;
    }
    const bool continues_run = !bounds.empty() && first <= picked_until + 1;
    if (continues_run) {
      bounds.back() = last;
    } else {
      bounds.insert(bounds.end(), {first, last});
    }
  };

  bool was_unfamiliar = false;
  for (i64 start = 0; start + GRAM_BYTES <= len(text); start += GRAM_STEP) {
    const bool is_unfamiliar = !is_familiar(&text[start]);
    // The two are added, so that there is one branch, which is seldom taken.
    if (int{was_unfamiliar} + int{is_unfamiliar} == 2) [[unlikely]] {
      pick_words(start - GRAM_STEP + 1, start + GRAM_BYTES - 2);
    }
    was_unfamiliar = is_unfamiliar;
  }
  return bounds;
}

}  // namespace NCE_ISA
