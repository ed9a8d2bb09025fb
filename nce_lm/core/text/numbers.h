// Prints numbers, several times as fast as Python's `%` does.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns a line of text for each number, with the digits that Python's `%` would give it.
//
// The `notation` is 'f', for `precision` digits after the point, or 'g', for that many significant
// digits.
vector<u8> format_numbers(In<double> numbers, char notation, i64 precision);

}  // namespace NCE_ISA
