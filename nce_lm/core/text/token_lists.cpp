#include "text/token_lists.h"

namespace NCE_ISA {

std::tuple<vector<u8>, i64> join_json_strings(In<u8> json, In<u8> other_bytes) {
  std::array<bool, 256> is_allowed{};
  for (const u8 byte : other_bytes) {
    is_allowed[byte] = true;
  }
  vector<u8> joined(json.size() + 2);
  u8* end = joined.data();
  *end++ = '"';
  i64 num_strings = 0;
  for (i64 offset = 0; offset < len(json); ++offset) {
    if (json[offset] != '"') {
      require(is_allowed[json[offset]], "it has something other than strings");
      continue;
    }
    if (num_strings > 0) {
      *end++ = ' ';
    }
    ++num_strings;
    for (++offset; offset < len(json) && json[offset] != '"'; ++offset) {
      // The byte after a backslash cannot end the string.
      if (json[offset] == '\\' && offset + 1 < len(json)) {
        *end++ = json[offset++];
      }
      *end++ = json[offset];
    }
  }
  *end++ = '"';
  joined.resize(end - joined.data());
  return {std::move(joined), num_strings};
}

}  // namespace NCE_ISA
