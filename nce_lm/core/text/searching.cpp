#include "text/searching.h"

#include "simd/bytes.h"

namespace NCE_ISA {
namespace {

// Returns the first offset from `start` on at which `part` occurs, or npos. It compares the whole
// of `part`, which is not empty, only where its first and last bytes both match.
size_t find_part(Text text, Text part, i64 start) {
  const auto first = u8(part.front());
  const auto last = u8(part.back());
  const auto flag_candidates = [&](const u8* bytes) {
    return (load_bytes(bytes) == first) & (load_bytes(bytes + len(part) - 1) == last);
  };
  for (; start + BLOCK_BYTES + len(part) <= len(text); start += BLOCK_BYTES) {
    const u8* block = reinterpret_cast<const u8*>(&text[start]);
    for (u64 mask = test_block(block, flag_candidates); mask != 0; mask &= mask - 1) {
      const i64 offset = start + std::countr_zero(mask);
      if (text.substr(offset).starts_with(part)) {
        return offset;
      }
    }
  }
  return text.find(part, start);
}

// Returns the code of the last character of a text that is not empty.
i64 decode_last(Text text) {
  i64 start = len(text) - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) {
    --start;
  }
  return decode_first(text.substr(start)).code;
}

}  // namespace

bool contains(In<u8> text, In<u8> part) {
  return part.empty() || find_part(as_text(text), as_text(part), 0) != Text::npos;
}

vector<u8> straighten_apostrophes(In<u8> text, const CharacterClasses& classes) {
  constexpr Text CURLY = "’";
  const Text whole = as_text(text);
  vector<u8> result;
  result.reserve(text.size());
  i64 num_copied = 0;
  size_t offset = find_part(whole, CURLY, 0);
  while (offset != Text::npos) {
    const Text before = whole.substr(0, offset);
    const Text after = whole.substr(offset + CURLY.size());
    const bool is_inside_word = !before.empty() && classes[decode_last(before)] != 0 &&
                                !after.empty() && classes[decode_first(after).code] != 0;
    if (is_inside_word) {
      result.insert(result.end(), text.begin() + num_copied, text.begin() + len(before));
      result.push_back('\'');
      num_copied = len(before) + len(CURLY);
    }
    offset = find_part(whole, CURLY, len(before) + len(CURLY));
  }
  result.insert(result.end(), text.begin() + num_copied, text.end());
  return result;
}

}  // namespace NCE_ISA
