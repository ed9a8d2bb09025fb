// Reads the numbers in a file of vectors. `vectors/formats/word2vec.py` describes those files.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns the decimal numbers in a text that has white space between them, rounded as numpy would.
//
// It returns no numbers if any part of the text is unusual, such as "nan", "1e-30" or a number of
// twenty digits. The caller must then read the text in a slower way.
vector<float> parse_usual_numbers(In<u8> text);

// Returns whether those bytes, as floats, have no infinity and no NaN.
bool are_finite_floats(In<u8> bytes);

}  // namespace NCE_ISA
