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

// Decodes the first character of a text. If that is not valid UTF-8, it returns a one-byte NUL.
inline DecodedCharacter decode_first(Text text) {
  // A code below the entry for its size is an overlong encoding. The size of 1 is a stray
  // continuation byte, which can never reach its entry.
  static constexpr std::array<i64, 5> MIN_CODES{0, 0x80, 0x80, 0x800, 0x10000};
  const i64 size = std::countl_one(u8(text[0]));  // It is 0 for ASCII.
  if (size > min<i64>(len(text), 4)) {
    return {0, 1};
  }
  i64 code = text[0] & (0x7F >> size);
  i64 tag_errors = 0;  // It stays below 0x40 while every later byte starts with the bits 10.
  for (i64 i = 1; i < size; ++i) {
    code = (code << 6) | (text[i] & 0x3F);
    tag_errors |= u8(text[i]) ^ 0x80;
  }
  const bool is_surrogate = (code >> 11) == (0xD800 >> 11);
  if (tag_errors >= 0x40 || code < MIN_CODES[size] || code >= NUM_CODE_POINTS || is_surrogate) {
    return {0, 1};
  }
  return {code, max<i64>(size, 1)};
}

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

// Returns the indices of the lines that cleaning might change, so that Python can skip the others.
//
// Those are the lines that are empty, have a space at an end or two in a row, or have "s>", as the
// markers <s> and </s> do. A line with other bytes than printable ASCII is also judged by
// `classes`, which `io/cleaning.py` names:
//
//   0  NEVER_DOUBTFUL     Cleaning leaves the character alone.
//   1  DOUBTFUL_IN_PAIRS  Cleaning might change it if the one before it has this class too.
//   2  ALWAYS_DOUBTFUL    Cleaning might change it.
vector<i64> find_lines_to_clean(In<u8> text, const CharacterClasses& classes);

}  // namespace NCE_ISA
