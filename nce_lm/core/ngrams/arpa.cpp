#include "ngrams/arpa.h"

#include <cmath>

namespace NCE_ISA {
namespace {

// Appends a number to six decimal places, or "0" if it rounds to zero.
inline void append_number(double number, vector<u8>& text) {
  constexpr double MAX_MAGNITUDE = 99;  // ARPA files write the logarithm of zero as -99.
  constexpr i64 ONE = 1'000'000;
  const auto millionths = i64(std::llrint(std::fmin(std::abs(number), MAX_MAGNITUDE) * ONE));
  if (millionths == 0) {
    text.push_back('0');
    return;
  }
  if (number < 0) {
    text.push_back('-');
  }
  const i64 first_unit = millionths < 10 * ONE ? ONE : 10 * ONE;
  for (i64 unit = first_unit; unit > 0; unit /= 10) {
    if (unit == ONE / 10) {
      text.push_back('.');
    }
    text.push_back('0' + millionths / unit % 10);
  }
}

}  // namespace

vector<u8> format_arpa_rows(In<i32> ngrams, In<double> log_probs, In<double> backoffs,
                            In<u8> spellings, In<i64> offsets) {
  const i64 num_ngrams = len(log_probs);
  require(len(backoffs) == num_ngrams && std::ranges::is_sorted(offsets));
  require_within(ngrams, 0, len(offsets) - 1);
  require_within(offsets, 0, len(spellings) + 1);
  vector<u8> text;
  for (i64 index = 0; index < num_ngrams; ++index) {
    append_number(log_probs[index], text);
    text.push_back('\t');
    for (i64 i = index; i < len(ngrams); i += num_ngrams) {
      const i32 word = ngrams[i];
      text.insert(text.end(), spellings.begin() + offsets[word],
                  spellings.begin() + offsets[word + 1]);
    }
    text.pop_back();  // the space after the last word
    if (!std::isnan(backoffs[index])) {
      text.push_back('\t');
      append_number(backoffs[index], text);
    }
    text.push_back('\n');
  }
  return text;
}

}  // namespace NCE_ISA
