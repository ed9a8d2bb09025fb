// Splits a word into *pre-tokens*, which no merge of byte-pair encoding may cross.
#pragma once

#include "text/characters.h"

namespace NCE_ISA {

// A character's class is a set of bits: 1 for letters, 2 for digits and 4 for the rest. A character
// of ASCII has just one, and its letters are A to Z and a to z. A pre-token is a run of characters
// that all have the lowest bit of its first character. The space before a word belongs to the
// word's first pre-token.
struct PreTokenizer {
  const CharacterClasses& classes;
  i64 max_run;               // in characters
  i64 max_digit_run;         // the same for digits
  bool splits_contractions;  // as GPT-2 does with 's, 'll and so on

  // Returns the size in bytes of the first pre-token of `text`, which is a word or the rest of one.
  i64 measure_first(Text text, bool follows_space) const {
    return read_first(text, follows_space, [](i64 /*code*/, Text /*bytes*/) {});
  }

  // Does the same, and calls `visit(code, bytes)` for each of that pre-token's characters.
  template <class Visit> i64 read_first(Text text, bool follows_space, Visit visit) const {
    constexpr u8 DIGIT_BIT = 2;
    if (splits_contractions && !follows_space && text[0] == '\'') {
      for (const Text contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
        if (text.starts_with(contraction)) {
          for (const char& byte : contraction) {
            visit(byte, Text(&byte, 1));
          }
          return len(contraction);
        }
      }
    }
    DecodedCharacter character = decode_first(text);
    const u8 first_class = classes[character.code];
    const u8 run_bit = first_class & -first_class;  // its lowest bit
    const i64 max_characters = run_bit == DIGIT_BIT ? max_digit_run : max_run;
    Text rest = text;
    for (i64 length = 1;; ++length) {
      visit(character.code, rest.substr(0, character.size));
      rest.remove_prefix(character.size);
      if (rest.empty() || length >= max_characters) {
        break;
      }
      character = decode_first(rest);
      if ((classes[character.code] & run_bit) == 0) {
        break;
      }
    }
    return len(text) - len(rest);
  }
};

}  // namespace NCE_ISA
