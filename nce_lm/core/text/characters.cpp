#include "text/characters.h"

namespace NCE_ISA {
namespace {

// The next two loops accumulate in bytes and never stop early, so that they are vectorised.

bool has_odd_spaces_or_marker(Text line) {
  auto is_odd = u8(line.empty() || line.front() == ' ' || line.back() == ' ');
  for (i64 i = 1; i < len(line); ++i) {
    is_odd |= u8((line[i] == ' ') & (line[i - 1] == ' '));
    is_odd |= u8((line[i] == '>') & (line[i - 1] == 's'));
  }
  return is_odd != 0;
}

bool is_printable_ascii(Text line) {
  u8 is_printable = 1;
  for (const char byte : line) {
    is_printable &= u8(int8_t(byte) >= ' ');  // Bytes beyond ASCII are negative.
  }
  return is_printable != 0;
}

// Whether a character is ALWAYS_DOUBTFUL (2), or two neighbours are both DOUBTFUL_IN_PAIRS (1).
// Those are exactly the cases in which two neighbours' classes add up to more than 1. A byte that
// is not UTF-8 has the class of NUL.
bool has_doubtful_character(Text line, const CharacterClasses& classes) {
  i64 previous_class = 0;
  i64 offset = 0;
  while (offset < len(line)) {
    const DecodedCharacter character = decode_first(line.substr(offset));
    const i64 current_class = classes[character.code];
    if (current_class + previous_class > 1) {
      return true;
    }
    previous_class = current_class;
    offset += character.size;
  }
  return false;
}

}  // namespace

// Fills in the entries of the block that holds `code`, and returns that code's entry.
u8 CharacterClasses::load_block(i64 code) const {
  constexpr i64 BLOCK_SIZE = 256;
  const i64 first_code = code / BLOCK_SIZE * BLOCK_SIZE;
  const vector<u8> block = classify(first_code, first_code + BLOCK_SIZE);
  for (i64 i = 0; i < BLOCK_SIZE; ++i) {
    (*entries)[first_code + i] = block.at(i) | IS_LOADED;
  }
  return (*entries)[code];
}

vector<i64> find_lines_to_clean(In<u8> text, const CharacterClasses& classes) {
  vector<i64> line_indices;
  Text rest = as_text(text);
  for (i64 index = 0; !rest.empty(); ++index) {
    const Text line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(min(line.size() + 1, rest.size()));
    if (has_odd_spaces_or_marker(line) ||
        (!is_printable_ascii(line) && has_doubtful_character(line, classes))) {
      line_indices.push_back(index);
    }
  }
  return line_indices;
}

}  // namespace NCE_ISA
