// Cuts text into *pieces*, such as words, by a rule that is tested on many bytes at once.
#pragma once

#include "simd/bytes.h"
#include "text/characters.h"

namespace NCE_ISA {

// A batch is large enough to overlap its waits for RAM, and small enough to stay in the L1 cache.
constexpr i64 USUAL_BATCH_PIECES = 256;
constexpr i64 MAX_BATCH_PIECES = USUAL_BATCH_PIECES + BLOCK_BYTES;

// Consecutive pieces of a text. None is empty, and BLOCK_BYTES after each may be read.
struct Pieces {
  In<const u8*> boundaries;

  i64 size() const { return len(boundaries) - 1; }
  In<u8> operator[](i64 index) const { return {boundaries[index], boundaries[index + 1]}; }
};

// Flags the bytes that separate the words of clean text.
inline ByteFlags flag_separators(Bytes bytes) { return (bytes == ' ') | (bytes == '\n'); }

// Addresses are written in groups of this many. A block of English seldom has more pieces.
constexpr i64 ADDRESS_GROUP_SIZE = 20;

// Writes the address of each byte of a block whose bit is set in `mask`, and returns their number.
// It fills up the last group with junk, since a branch on the exact number would be mispredicted.
inline i64 list_flagged_bytes(const u8* block, u64 mask, const u8** addresses) {
  const i64 count = std::popcount(mask);
  for (; mask != 0; addresses += ADDRESS_GROUP_SIZE) {
#pragma GCC unroll ADDRESS_GROUP_SIZE
    for (i64 i = 0; i < ADDRESS_GROUP_SIZE; ++i) {
      addresses[i] = block + std::countr_zero(mask);
      mask &= mask - 1;  // clears the lowest bit
      // Without this, GCC would pack the addresses into vectors, which is slower.
      asm volatile("" ::: "memory");
    }
  }
  return count;
}

// Cuts `prefix` and then `text` into pieces, and calls `visit` with each batch of `Pieces`.
//
// `flag_starts(previous, current)` takes two `Bytes`, of which the first lies one byte earlier in
// the text. It flags the current bytes that start a piece.
template <class FlagStarts, class Visit>
void for_each_batch_of_pieces(Text prefix, In<u8> text, FlagStarts flag_starts, Visit visit) {
  const i64 size = len(prefix) + len(text);
  if (size == 0) {
    return;
  }
  vector<u8> padded_text;
  padded_text.reserve(size + BLOCK_BYTES);
  padded_text.insert(padded_text.end(), prefix.begin(), prefix.end());
  padded_text.insert(padded_text.end(), text.begin(), text.end());
  padded_text.resize(size + BLOCK_BYTES);

  std::array<const u8*, MAX_BATCH_PIECES + ADDRESS_GROUP_SIZE> boundaries;
  boundaries[0] = padded_text.data();
  i64 num_boundaries = 1;
  for (i64 offset = 1; offset < size; offset += BLOCK_BYTES) {
    const u8* block = &padded_text[offset];
    u64 starts = test_block(block, [&](const u8* bytes) {
      return flag_starts(load_bytes(bytes - 1), load_bytes(bytes));
    });
    if (size - offset < BLOCK_BYTES) {
      starts &= (u64{1} << (size - offset)) - 1;
    }
    num_boundaries += list_flagged_bytes(block, starts, &boundaries[num_boundaries]);
    if (num_boundaries > USUAL_BATCH_PIECES) {
      visit(Pieces{{boundaries.data(), size_t(num_boundaries)}});
      boundaries[0] = boundaries[num_boundaries - 1];
      num_boundaries = 1;
    }
  }
  boundaries[num_boundaries] = &padded_text[size];
  visit(Pieces{{boundaries.data(), size_t(num_boundaries + 1)}});
}

}  // namespace NCE_ISA
