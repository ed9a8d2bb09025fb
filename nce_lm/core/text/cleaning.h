// The core's share of cleaning text. `io/cleaning.py` has the rules, and does the rest.
//
// A line is *doubtful* if cleaning might change it. That is so if it is empty, or has a control
// code, a space at an end or two in a row, or "s>", as the markers <s> and </s> do. Characters
// beyond ASCII are judged by `classes`, which `io/cleaning.py` names:
//
//   0  NEVER_DOUBTFUL     Cleaning leaves the character alone.
//   1  DOUBTFUL_IN_PAIRS  Cleaning might change it if the one before it has this class too.
//   2  ALWAYS_DOUBTFUL    Cleaning might change it anywhere.
//   3  WHITE_SPACE        Cleaning turns it into a space, so it is always doubtful too.
//
// A byte that is not UTF-8 has the class of NUL.
#pragma once

#include <tuple>

#include "text/characters.h"

namespace NCE_ISA {

// Returns the indices of the doubtful lines, so that Python can skip the others.
vector<i64> find_lines_to_clean(In<u8> text, const CharacterClasses& classes);

// Leaves single spaces between words and none around them, and drops the blank lines. That is all
// the cleaning that most doubtful lines need.
//
// The text is records of whole lines, and `record_ends` has the offset just after each record. It
// returns the new text, the new `record_ends`, and the indices of the lines that are still
// doubtful.
std::tuple<vector<u8>, vector<i64>, vector<i64>> tidy_white_space(In<u8> text, In<i64> record_ends,
                                                                  const CharacterClasses& classes);

}  // namespace NCE_ISA
