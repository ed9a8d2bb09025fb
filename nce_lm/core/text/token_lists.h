// Reads the long lists of a `tokenizer.json` without making a Python string of each token.
#pragma once

#include <tuple>

#include "text/characters.h"

namespace NCE_ISA {

// Takes valid JSON, and joins all the strings in it into one JSON string, with spaces between them.
// It returns that, with its quotes and escapes, and the number of strings.
//
// It throws unless every byte outside the strings is one of `other_bytes`.
std::tuple<vector<u8>, i64> join_json_strings(In<u8> json, In<u8> other_bytes);

}  // namespace NCE_ISA
