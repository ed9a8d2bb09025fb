// A double holds exactly any integer of 15 digits, and any power of ten up to 10²². So the product
// or quotient of two such numbers is rounded only once, and correctly. This is Clinger's fast path.
#include "vectors/parsing.h"

#include <array>
#include <cmath>
#include <optional>

#include "text/characters.h"

namespace NCE_ISA {
namespace {

constexpr i64 MAX_EXACT_DIGITS = 15;
constexpr i64 MAX_EXPONENT_DIGITS = 3;
constexpr std::array POWERS_OF_TEN = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                      1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                      1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

// Each function here that takes something removes it from the start of the text, if it is there.

bool take(Text& text, char character) {
  const bool is_there = text.starts_with(character);
  text.remove_prefix(is_there ? 1 : 0);
  return is_there;
}

bool take_white_space(Text& text) {
  return take(text, ' ') || take(text, '\t') || take(text, '\r') || take(text, '\n');
}

// Appends the digits to those of `number`, and returns how many there were.
i64 take_digits(Text& text, u64& number) {
  i64 count = 0;
  while (count < len(text) && '0' <= text[count] && text[count] <= '9') {
    number = 10 * number + (text[count] - '0');
    ++count;
  }
  text.remove_prefix(count);
  return count;
}

// Takes the part of a number that follows its "e".
std::optional<i64> take_exponent(Text& text) {
  const bool is_negative = take(text, '-');
  if (!is_negative) {
    take(text, '+');
  }
  u64 magnitude = 0;
  const i64 num_digits = take_digits(text, magnitude);
  if (num_digits == 0 || num_digits > MAX_EXPONENT_DIGITS) {
    return std::nullopt;
  }
  return is_negative ? -i64(magnitude) : i64(magnitude);
}

std::optional<double> take_number(Text& text) {
  const bool is_negative = take(text, '-');
  u64 digits = 0;
  const i64 num_whole_digits = take_digits(text, digits);
  const i64 num_decimals = take(text, '.') ? take_digits(text, digits) : 0;
  const i64 num_digits = num_whole_digits + num_decimals;
  const std::optional<i64> exponent = take(text, 'e') ? take_exponent(text) : 0;
  if (num_digits == 0 || num_digits > MAX_EXACT_DIGITS || !exponent) {
    return std::nullopt;
  }
  const i64 power = *exponent - num_decimals;
  if (std::abs(power) >= len(POWERS_OF_TEN)) {
    return std::nullopt;
  }
  const double scale = POWERS_OF_TEN[std::abs(power)];
  const double magnitude = power < 0 ? double(digits) / scale : double(digits) * scale;
  return std::copysign(magnitude, 0.5 - double(is_negative));  // A branch could not be predicted.
}

}  // namespace

vector<float> parse_usual_numbers(In<u8> text) {
  vector<float> numbers;
  Text unread = as_text(text);
  while (!unread.empty()) {
    if (take_white_space(unread)) {
      continue;
    }
    const std::optional<double> number = take_number(unread);
    const bool has_ended = unread.empty() || take_white_space(unread);
    if (!number || !has_ended) {
      return {};
    }
    numbers.push_back(float(*number));
  }
  return numbers;
}

bool are_finite_floats(In<u8> bytes) {
  bool all_finite = true;
  for (size_t start = 0; start + sizeof(float) <= bytes.size(); start += sizeof(float)) {
    float number = 0;
    std::memcpy(&number, &bytes[start], sizeof number);
    all_finite &= std::isfinite(number);
  }
  return all_finite;
}

}  // namespace NCE_ISA
