// Prints numbers, several times as fast as Python's `%` does.
#pragma once

#include <cmath>
#include <optional>

#include "common.h"

namespace NCE_ISA {

// Returns a number's magnitude times `scale`, rounded to an integer, which is far quicker to print.
//
// It returns nothing if the product is too imprecise to tell which way the exact one would be
// rounded, or is not finite.
inline std::optional<u64> round_scaled(double number, double scale) {
  constexpr double MAX_SCALED = 1e11;
  constexpr double MAX_ROUNDING = 0.4999;
  const double scaled = std::abs(number) * scale;
  const double rounded = std::rint(scaled);
  if (scaled < MAX_SCALED && std::abs(scaled - rounded) < MAX_ROUNDING) {
    return u64(rounded);
  }
  return std::nullopt;
}

// Returns a line of text for each number, with the digits that Python's `%` would give it.
//
// The `notation` is 'f', for `precision` digits after the point, or 'g', for that many significant
// digits.
vector<u8> format_numbers(In<double> numbers, char notation, i64 precision);

}  // namespace NCE_ISA
