// Undoes the escapes in JSON's strings, from UTF-8 to UTF-8.
//
// These functions do not parse JSON. msgspec does that, in `io/json_lines.py`, but it can undo a
// string's escapes only by making a Python string of it, which costs several times as much.
#pragma once

#include <tuple>

#include "common.h"

namespace NCE_ISA {

// Returns JSON with UTF-8 in place of each escape of a character beyond ASCII, such as \u00e9.
//
// That changes neither what the JSON means nor whether it is valid, since bad escapes are left as
// they are. A parser then has fewer bytes to read, and reads them far faster.
vector<u8> expand_unicode_escapes(In<u8> json);

// Takes some JSON strings as they are written, with their quotes, and joined end to end. Returns
// their contents, each followed by a line feed, and the offset just after each of those.
//
// It throws if anything there is not a string, or has a bad escape or half of a surrogate pair.
std::tuple<vector<u8>, vector<i64>> unquote_json_strings(In<u8> literals);

}  // namespace NCE_ISA
