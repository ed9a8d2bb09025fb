// Text as UTF-8 bytes, and the classes of its characters.
//
// *Clean text*, which most of this folder works on, has single spaces between words and a line feed
// after every line.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <string_view>

#include "common.h"

namespace NCE_ISA {

using Text = std::string_view;

inline Text as_text(In<u8> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

constexpr i64 NUM_CODE_POINTS = 0x110000;

struct DecodedCharacter {
  i64 code;
  i64 size;  // in bytes
};

// Whether a byte of UTF-8 is inside a character, and not the first of one.
inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// Decodes the first character of a text. If that is not valid UTF-8, it returns a one-byte NUL.
[[gnu::always_inline]] inline DecodedCharacter decode_first(Text text) {
  // Each size has a branch of its own. The processor predicts those, and so need not wait
  // for one character's size before it starts on the next.
  const u8 lead = text[0];
  if (lead < 0x80) {
    return {lead, 1};
  }
  if (0xC2 <= lead && lead < 0xE0 && len(text) >= 2 && is_continuation_byte(text[1])) {
    return {(lead & 0x1F) << 6 | (text[1] & 0x3F), 2};
  }
  if (lead >> 4 == 0xE && len(text) >= 3 && is_continuation_byte(text[1]) &&
      is_continuation_byte(text[2])) {
    const i64 code = (lead & 0x0F) << 12 | (text[1] & 0x3F) << 6 | (text[2] & 0x3F);
    const bool is_surrogate = (code >> 11) == (0xD800 >> 11);
    if (code >= 0x800 && !is_surrogate) {
      return {code, 3};
    }
  }
  if (lead >> 3 == 0x1E && len(text) >= 4 && is_continuation_byte(text[1]) &&
      is_continuation_byte(text[2]) && is_continuation_byte(text[3])) {
    const i64 code =
        (lead & 0x07) << 18 | (text[1] & 0x3F) << 12 | (text[2] & 0x3F) << 6 | (text[3] & 0x3F);
    if (0x10000 <= code && code < NUM_CODE_POINTS) {
      return {code, 4};
    }
  }
  return {0, 1};
}

// Returns whether all of a text is valid UTF-8.
bool is_utf8(In<u8> text);

// A table with a seven-bit class for each character, whose meaning is up to its user.
//
// The core has no Unicode data of its own. It asks a Python function for the classes of a block of
// code points when it first meets one of them. Threads may share the table.
class CharacterClasses {
 public:
  using Classify = std::function<vector<u8>(i64 first_code, i64 end_code)>;
  explicit CharacterClasses(Classify classify) : classify(std::move(classify)) {}

  u8 operator[](i64 code) const {
    const u8 entry = (*entries)[code].load(std::memory_order_relaxed);
    return (entry != 0 ? entry : load_block(code)) ^ IS_LOADED;
  }

 private:
  static constexpr u8 IS_LOADED = 0x80;  // An entry is 0, or else this bit and the class.
  using Entries = std::array<std::atomic<u8>, NUM_CODE_POINTS>;

  u8 load_block(i64 code) const;

  Classify classify;
  std::unique_ptr<Entries> entries = std::make_unique<Entries>();
};

}  // namespace NCE_ISA
