#include "text/characters.h"

namespace NCE_ISA {
namespace {

// Returns 1 if UTF-8 does not allow a byte after the three that come before it, and otherwise 0.
[[gnu::always_inline]] inline u8 is_misplaced(u8 third_before, u8 second_before, u8 before,
                                              u8 byte) {
  const bool must_continue = (before >= 0xC0) | (second_before >= 0xE0) | (third_before >= 0xF0);
  const bool continues = (byte & 0xC0) == 0x80;
  const bool is_overlong = ((byte & 0xFE) == 0xC0) | ((before == 0xE0) & (byte < 0xA0)) |
                           ((before == 0xF0) & (byte < 0x90));
  const bool is_surrogate = (before == 0xED) & (byte >= 0xA0);
  const bool is_too_large = (byte >= 0xF5) | ((before == 0xF4) & (byte >= 0x90));
  return u8((must_continue != continues) | is_overlong | is_surrogate | is_too_large);
}

// The same for the byte at an offset, where the text is taken to have NULs beyond its ends.
u8 is_misplaced_at(In<u8> text, i64 offset) {
  const auto at = [text](i64 i) { return 0 <= i && i < len(text) ? text[i] : u8{0}; };
  return is_misplaced(at(offset - 3), at(offset - 2), at(offset - 1), at(offset));
}

}  // namespace

bool is_utf8(In<u8> text) {
  // The loop accumulates in a byte and never stops early, so that it is vectorised.
  u8 has_error = is_misplaced_at(text, 0) | is_misplaced_at(text, 1) | is_misplaced_at(text, 2);
  for (i64 i = 3; i < len(text); ++i) {
    has_error |= is_misplaced(text[i - 3], text[i - 2], text[i - 1], text[i]);
  }
  has_error |= is_misplaced_at(text, len(text));  // The last character may be cut short.
  return has_error == 0;
}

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

}  // namespace NCE_ISA
