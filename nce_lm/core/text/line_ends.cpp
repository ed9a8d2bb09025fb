#include "text/line_ends.h"

#include "text/characters.h"

namespace NCE_ISA {

vector<i64> find_line_ends(In<u8> text) {
  const Text characters = as_text(text);
  vector<i64> ends;
  size_t offset = characters.find('\n');
  while (offset != Text::npos) {
    ends.push_back(i64(offset) + 1);
    offset = characters.find('\n', offset + 1);
  }
  return ends;
}

vector<i64> find_line_ends_in_ids(In<i32> ids, i32 end_id) {
  // Every position is written, and the next overwrites it unless it is an end. That needs no
  // branch, which the processor could not predict, but it does need one entry to spare.
  vector<i64> ends(std::ranges::count(ids, end_id) + 1);
  i64 num_ends = 0;
  for (i64 i = 0; i < len(ids); ++i) {
    ends[num_ends] = i + 1;
    num_ends += i64{ids[i] == end_id};
  }
  ends.pop_back();
  return ends;
}

}  // namespace NCE_ISA
