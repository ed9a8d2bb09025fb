#include "text/numbers.h"

#include <array>
#include <charconv>
#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 MAX_PRECISION = 17;
// The largest double has 309 digits. This leaves room for a sign, a point and the decimals too.
constexpr i64 MAX_NUMBER_BYTES = 311 + MAX_PRECISION;

}  // namespace

vector<u8> format_numbers(In<double> numbers, char notation, i64 precision) {
  require(notation == 'f' || notation == 'g', "the notation must be f or g");
  require(0 <= precision && precision <= MAX_PRECISION, "the precision is out of range");
  const auto format = notation == 'f' ? std::chars_format::fixed : std::chars_format::general;
  vector<u8> text;
  std::array<char, MAX_NUMBER_BYTES> digits{};
  for (double number : numbers) {
    if (std::isnan(number)) {
      number = std::fabs(number);  // Python never prints "-nan".
    }
    char* const first = digits.data();
    char* const end = std::to_chars(first, first + len(digits), number, format, int(precision)).ptr;
    text.insert(text.end(), first, end);
    text.push_back('\n');
  }
  return text;
}

}  // namespace NCE_ISA
