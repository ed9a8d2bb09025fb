#include "text/numbers.h"

#include <array>
#include <charconv>
#include <cmath>

namespace NCE_ISA {
namespace {

constexpr i64 MAX_PRECISION = 17;
// The largest double has 309 digits. This leaves room for a sign, a point and the decimals too.
constexpr i64 MAX_NUMBER_BYTES = 311 + MAX_PRECISION;

// Writes a number with `precision` significant digits, and returns the end of what it wrote.
char* write_general(char* out, double number, int precision) {
  char* const limit = out + MAX_NUMBER_BYTES;
  return std::to_chars(out, limit, number, std::chars_format::general, precision).ptr;
}

// Writes a number with `precision` digits after its point, and returns the end of what it wrote.
// `scale` is 10 to the power of `precision`.
char* write_fixed(char* out, double number, int precision, double scale) {
  const std::optional<u64> scaled = round_scaled(number, scale);
  char* const limit = out + MAX_NUMBER_BYTES;
  // The point can be inserted only if there are digits on both sides of it.
  if (!scaled || precision == 0 || double(*scaled) < scale) {
    return std::to_chars(out, limit, number, std::chars_format::fixed, precision).ptr;
  }
  if (number < 0) {
    *out++ = '-';
  }
  char* const point = std::to_chars(out, limit, *scaled).ptr - precision;
  std::memmove(point + 1, point, MAX_PRECISION);  // A copy of a fixed size needs no call.
  *point = '.';
  return point + 1 + precision;
}

}  // namespace

vector<u8> format_numbers(In<double> numbers, char notation, i64 precision) {
  require(notation == 'f' || notation == 'g', "the notation must be f or g");
  require(0 <= precision && precision <= MAX_PRECISION, "the precision is out of range");
  const double scale = std::pow(10.0, precision);
  vector<u8> text;
  std::array<u8, MAX_NUMBER_BYTES + 1> line{};
  char* const first = reinterpret_cast<char*>(line.data());
  for (double number : numbers) {
    if (std::isnan(number)) {
      number = std::fabs(number);  // Python never prints "-nan".
    }
    char* const end = notation == 'f' ? write_fixed(first, number, int(precision), scale)
                                      : write_general(first, number, int(precision));
    *end = '\n';
    text.insert(text.end(), line.data(), line.data() + (end + 1 - first));
  }
  return text;
}

}  // namespace NCE_ISA
