#include "ngrams/arpa.h"

#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 MAX_NUMBER_BYTES = 10;  // as in -99.000000

// Writes a number to six decimal places, or "0" if it rounds to zero. Returns where it ends.
inline u8* write_number(double number, u8* text) {
  constexpr double MAX_MAGNITUDE = 99;  // ARPA files write the logarithm of zero as -99.
  constexpr u32 ONE = 1'000'000;
  const double magnitude = std::abs(number) < MAX_MAGNITUDE ? std::abs(number) : MAX_MAGNITUDE;
  const auto millionths = u32(std::llrint(magnitude * ONE));
  if (millionths == 0) {
    *text++ = '0';
    return text;
  }
  if (number < 0) {
    *text++ = '-';
  }
  if (millionths >= 10 * ONE) {
    *text++ = '0' + millionths / (10 * ONE);
  }
  *text++ = '0' + millionths / ONE % 10;
  *text++ = '.';
#pragma GCC unroll 6  // The divisors are then constants, so no division is left.
  for (u32 unit = ONE / 10; unit > 0; unit /= 10) {
    *text++ = '0' + millionths / unit % 10;
  }
  return text;
}

// Copies a word's spelling, and returns where it ends. It may write SHORT_WORD_BYTES beyond that,
// since a copy of a fixed size is much faster.
constexpr i64 SHORT_WORD_BYTES = 16;
inline u8* write_word(i64 word, In<u8> spellings, In<i64> offsets, u8* text) {
  const i64 start = offsets[word];
  const i64 size = offsets[word + 1] - start;
  if (size <= SHORT_WORD_BYTES && start + SHORT_WORD_BYTES <= len(spellings)) {
    std::memcpy(text, spellings.data() + start, SHORT_WORD_BYTES);
  } else {
    std::copy_n(spellings.begin() + start, size, text);
  }
  return text + size;
}

}  // namespace

vector<u8> format_arpa_rows(In<i32> ngrams, In<double> log_probs, In<double> backoffs,
                            In<u8> spellings, In<i64> offsets) {
  const i64 num_ngrams = len(log_probs);
  require(len(backoffs) == num_ngrams && std::ranges::is_sorted(offsets));
  require_within(ngrams, 0, len(offsets) - 1);
  require_within(offsets, 0, len(spellings) + 1);

  // Besides its words, a line has at most two numbers, each with a separator.
  i64 max_bytes = num_ngrams * 2 * (MAX_NUMBER_BYTES + 1) + SHORT_WORD_BYTES;
  for (const i32 word : ngrams) {
    max_bytes += offsets[word + 1] - offsets[word];
  }
  vector<u8> text(max_bytes);
  u8* end = text.data();
  for (i64 index = 0; index < num_ngrams; ++index) {
    end = write_number(log_probs[index], end);
    *end++ = '\t';
    for (i64 i = index; i < len(ngrams); i += num_ngrams) {
      end = write_word(ngrams[i], spellings, offsets, end);
    }
    --end;  // the space after the last word
    if (!std::isnan(backoffs[index])) {
      *end++ = '\t';
      end = write_number(backoffs[index], end);
    }
    *end++ = '\n';
  }
  text.resize(end - text.data());
  return text;
}

}  // namespace NCE_ISA
