// Searches text for short strings, several times as fast as Python does.
#pragma once

#include "text/characters.h"

namespace NCE_ISA {

// Returns whether `part` occurs in `text`.
bool contains(In<u8> text, In<u8> part);

// Returns valid UTF-8 with ' in place of each ’ that lies between two characters of words. Those
// are the characters whose class is not 0.
vector<u8> straighten_apostrophes(In<u8> text, const CharacterClasses& classes);

}  // namespace NCE_ISA
