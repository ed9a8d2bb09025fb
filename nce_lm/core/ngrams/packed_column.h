// Arrays of integers that are packed into as few bits as still let any one be read at once.
#pragma once

#include <array>
#include <bit>

#include "common.h"

namespace NCE_ISA {

// Numbers are packed in blocks of 64, so a block of w-bit numbers takes exactly w i64s.
constexpr i64 PACKED_BLOCK_SHIFT = 6;
constexpr i64 PACKED_BLOCK_SIZE = 1 << PACKED_BLOCK_SHIFT;
constexpr i64 MAX_PACKED_BITS = 32;

// Returns the number at `index` in an array of `width`-bit numbers. It reads eight bytes, so the
// array must end with a spare i64.
inline i64 read_packed(const i64* packed, i64 width, i64 index) {
  const i64 bit = index * width;
  const u64 bits = load_u64(reinterpret_cast<const u8*>(packed) + (bit >> 3)) >> (bit & 7);
  return i64(bits & ((u64{1} << width) - 1));
}

inline void prefetch_packed(const i64* packed, i64 width, i64 index) {
  prefetch(reinterpret_cast<const u8*>(packed) + ((index * width) >> 3));
}

// An array of numbers below 2³², of which neighbours are close, as running totals are.
//
// Each block stores only its numbers' differences from its smallest, in the bits that the largest
// difference needs. A block's *header* has that smallest number in its high 32 bits, and the offset
// of the block in `payload`, in i64s, in its low 32 bits. The width is not stored, since it equals
// the distance to the next block's offset.
struct PackedColumn {
  const i64* headers;
  const i64* payload;

  i64 block_offset(i64 block) const { return headers[block] & 0xFFFFFFFF; }
  i64 block_width(i64 block) const { return block_offset(block + 1) - block_offset(block); }

  i64 operator[](i64 index) const {
    const i64 block = index >> PACKED_BLOCK_SHIFT;
    const auto smallest = i64(u64(headers[block]) >> 32);
    return smallest + read_packed(payload + block_offset(block), block_width(block),
                                  index & (PACKED_BLOCK_SIZE - 1));
  }

  // Reading a number takes two trips to memory. The second prefetch reads the header, so it should
  // come a while after the first.
  void prefetch_header(i64 index) const { prefetch(headers + (index >> PACKED_BLOCK_SHIFT)); }
  void prefetch_number(i64 index) const {
    const i64 block = index >> PACKED_BLOCK_SHIFT;
    prefetch_packed(payload + block_offset(block), block_width(block),
                    index & (PACKED_BLOCK_SIZE - 1));
  }
};

// Writes the two arrays of a `PackedColumn`. With a `fixed_width`, it instead writes a plain array
// for `read_packed` to `payload`, and the blocks have no headers.
class ColumnPacker {
 public:
  explicit ColumnPacker(i64 fixed_width = 0) : fixed_width(fixed_width) {}

  void add(i64 number) {
    block[num_waiting++] = number;
    if (num_waiting == PACKED_BLOCK_SIZE) {
      pack_block();
    }
  }

  // Fills the last block with copies of its last number. Then it appends the final offset to both
  // arrays. That gives the last block its width, and gives `read_packed` its spare i64.
  void finish() {
    while (num_waiting > 0) {
      add(block[num_waiting - 1]);
    }
    headers.push_back(offset);
    payload.push_back(offset);
  }

  // A caller may take these away at any time, and join the pieces later.
  vector<i64> headers;
  vector<i64> payload;

 private:
  [[gnu::noinline]] void pack_block() {
    const bool has_header = fixed_width == 0;
    const i64 smallest = has_header ? std::ranges::min(block) : 0;
    const i64 width =
        has_header ? i64(std::bit_width(u64(std::ranges::max(block) - smallest))) : fixed_width;
    require(width <= MAX_PACKED_BITS, "its counts are too large");
    if (has_header) {
      headers.push_back(i64(u64(smallest) << 32) | offset);
    }
    u64 pending_bits = 0;
    i64 bits_filled = 0;
    for (const i64 number : block) {
      const auto difference = u64(number - smallest);
      pending_bits |= difference << bits_filled;
      bits_filled += width;
      if (bits_filled >= 64) {
        payload.push_back(i64(pending_bits));
        bits_filled -= 64;
        pending_bits = difference >> (width - bits_filled);  // the bits that did not fit
      }
    }
    offset += width;
    num_waiting = 0;
  }

  i64 fixed_width;
  i64 offset = 0;  // of the next block in the whole payload, in i64s
  i64 num_waiting = 0;
  std::array<i64, PACKED_BLOCK_SIZE> block{};
};

}  // namespace NCE_ISA
