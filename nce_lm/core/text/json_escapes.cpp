#include "text/json_escapes.h"

#include "text/characters.h"

namespace NCE_ISA {
namespace {

constexpr i64 UNICODE_ESCAPE_SIZE = 6;  // A backslash, a u and four hexadecimal digits.
constexpr i64 FIRST_HIGH_SURROGATE = 0xD800;
constexpr i64 FIRST_LOW_SURROGATE = 0xDC00;
constexpr i64 END_OF_SURROGATES = 0xE000;

// The value of each byte as a hexadecimal digit, or NONE.
constexpr std::array<int8_t, 256> HEX_VALUES = [] {
  std::array<int8_t, 256> values{};
  values.fill(NONE);
  for (int8_t value = 0; value < 16; ++value) {
    values[u8("0123456789abcdef"[value])] = value;
    values[u8("0123456789ABCDEF"[value])] = value;
  }
  return values;
}();

// Returns the number in the \uXXXX that a text starts with, or a negative one if it has none.
[[gnu::always_inline]] inline i64 read_code_unit(Text text) {
  if (len(text) < UNICODE_ESCAPE_SIZE || text[0] != '\\' || text[1] != 'u') {
    return NONE;
  }
  i64 unit = 0;
  for (i64 i = 2; i < UNICODE_ESCAPE_SIZE; ++i) {
    unit = unit << 4 | HEX_VALUES[u8(text[i])];  // NONE has every bit set, so its sign stays.
  }
  return unit;
}

// Decodes the \uXXXX, or the surrogate pair of them, that a text starts with. If it has neither,
// the code is negative.
[[gnu::always_inline]] inline DecodedCharacter read_unicode_escape(Text text) {
  const i64 first = read_code_unit(text);
  if (first < FIRST_HIGH_SURROGATE || first >= END_OF_SURROGATES) {
    return {first, UNICODE_ESCAPE_SIZE};
  }
  const i64 second = read_code_unit(text.substr(UNICODE_ESCAPE_SIZE));
  if (first >= FIRST_LOW_SURROGATE || second < FIRST_LOW_SURROGATE || second >= END_OF_SURROGATES) {
    return {NONE, UNICODE_ESCAPE_SIZE};
  }
  const i64 offset = (first - FIRST_HIGH_SURROGATE) << 10 | (second - FIRST_LOW_SURROGATE);
  return {0x10000 + offset, 2 * UNICODE_ESCAPE_SIZE};
}

// Decodes the escape of any kind that a text starts with. If it is bad, the code is negative.
DecodedCharacter read_escape(Text text) {
  constexpr Text LETTERS = "n\"\\/trbf";
  constexpr Text MEANINGS = "\n\"\\/\t\r\b\f";
  const size_t index = len(text) < 2 ? Text::npos : LETTERS.find(text[1]);
  if (index == Text::npos) {
    return read_unicode_escape(text);
  }
  return {MEANINGS[index], 2};
}

// Writes a character in UTF-8, and returns the end of what it has written.
[[gnu::always_inline]] inline u8* write_character(u8* out, i64 code) {
  if (code < 0x80) {
    *out++ = u8(code);
    return out;
  }
  if (code < 0x800) {
    *out++ = u8(0xC0 | code >> 6);
  } else if (code < 0x10000) {
    *out++ = u8(0xE0 | code >> 12);
    *out++ = u8(0x80 | (code >> 6 & 0x3F));
  } else {
    *out++ = u8(0xF0 | code >> 18);
    *out++ = u8(0x80 | (code >> 12 & 0x3F));
    *out++ = u8(0x80 | (code >> 6 & 0x3F));
  }
  *out++ = u8(0x80 | (code & 0x3F));
  return out;
}

// Moves the first `size` bytes of the text to `out`, and returns the end of what it has written.
u8* move_prefix(u8* out, Text& text, size_t size) {
  std::memcpy(out, text.data(), size);
  text.remove_prefix(size);
  return out + size;
}

// Returns the first place in the text that has the byte, or else the text's end.
const char* find_or_end(Text text, char byte) {
  return text.data() + min(text.find(byte), text.size());
}

}  // namespace

vector<u8> expand_unicode_escapes(In<u8> json) {
  vector<u8> expanded(json.size());  // An escape is longer than its character.
  u8* out = expanded.data();
  Text rest = as_text(json);
  while (!rest.empty()) {
    if (rest[0] != '\\') {
      out = move_prefix(out, rest, min(rest.find('\\'), rest.size()));
      continue;
    }
    const DecodedCharacter character = read_unicode_escape(rest);
    if (character.code >= 0x80) {
      out = write_character(out, character.code);
      rest.remove_prefix(character.size);
    } else {  // The next byte goes with the backslash, since it may be another one.
      out = move_prefix(out, rest, min<size_t>(2, rest.size()));
    }
  }
  expanded.resize(out - expanded.data());
  return expanded;
}

std::tuple<vector<u8>, vector<i64>> unquote_json_strings(In<u8> literals) {
  vector<u8> contents(literals.size());
  vector<i64> ends;
  u8* out = contents.data();
  Text rest = as_text(literals);
  // Each of these is searched for again only when it has been passed, so no byte is read twice.
  const char* next_quote = rest.data();
  const char* next_backslash = find_or_end(rest, '\\');
  bool is_inside_string = false;
  while (!rest.empty()) {
    if (!is_inside_string) {
      require(rest[0] == '"', "a value is not a string");
      rest.remove_prefix(1);
      is_inside_string = true;
    }
    if (next_quote < rest.data()) {
      next_quote = find_or_end(rest, '"');
    }
    out = move_prefix(out, rest, min(next_quote, next_backslash) - rest.data());
    if (next_quote < next_backslash) {
      rest.remove_prefix(1);
      is_inside_string = false;
      *out++ = '\n';
      ends.push_back(out - contents.data());
    } else {
      const DecodedCharacter character = read_escape(rest);
      require(character.code >= 0, "a string has a bad escape, or no end");
      out = write_character(out, character.code);
      rest.remove_prefix(character.size);
      next_backslash = find_or_end(rest, '\\');
    }
  }
  require(!is_inside_string, "a string has no end");
  contents.resize(out - contents.data());
  return {std::move(contents), std::move(ends)};
}

}  // namespace NCE_ISA
