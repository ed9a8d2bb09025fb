#include "text/line_hashes.h"

namespace NCE_ISA {
namespace {

// Each bit of the result depends on every bit of the number.
u64 multiply_and_fold(u64 number) {
  const auto product = __uint128_t{number} * HASH_MULTIPLIER;
  return u64(product) ^ u64(product >> 64);
}

u64 hash_line(In<u8> line) {
  u64 hash = multiply_and_fold(LCG_MULTIPLIER + line.size());
  for (; len(line) > 8; line = line.subspan(8)) {
    hash = multiply_and_fold(hash ^ load_u64(line.data()));
  }
  u64 last_bytes = 0;
  for (const u8 byte : line) {
    last_bytes = (last_bytes << 8) | byte;
  }
  return multiply_and_fold(multiply_and_fold(hash ^ last_bytes));
}

}  // namespace

vector<u64> hash_lines(In<u8> text, In<i64> line_ends) {
  vector<u64> hashes;
  hashes.reserve(line_ends.size());
  i64 start = 0;
  for (const i64 end : line_ends) {
    require(start <= end && end <= len(text));
    hashes.push_back(hash_line(text.subspan(start, end - start)));
    start = end;
  }
  return hashes;
}

}  // namespace NCE_ISA
