// `Bytes`, a SIMD vector of bytes, and a way to test a block of text into a mask of bits.
#pragma once

#include <bit>

#include "common.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace NCE_ISA {

constexpr i64 BYTE_LANES = 4 * i64{NCE_LANES};  // bytes in a vector
constexpr i64 BLOCK_BYTES = 64;                 // as many as a mask has bits

using Bytes = u8 __attribute__((vector_size(BYTE_LANES)));
// The result of comparing `Bytes`. A lane is all ones where the comparison holds, and otherwise 0.
using ByteFlags = int8_t __attribute__((vector_size(BYTE_LANES)));

inline Bytes load_bytes(const u8* from) {
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return bytes;
}

// Returns a mask whose bit i is set if lane i is flagged.
inline u64 to_mask(ByteFlags flags) {
#if NCE_LANES == 16
  return _mm512_movepi8_mask(std::bit_cast<__m512i>(flags));
#elif NCE_LANES == 8
  return u32(_mm256_movemask_epi8(std::bit_cast<__m256i>(flags)));
#elif defined(__SSE2__)
  return u32(_mm_movemask_epi8(std::bit_cast<__m128i>(flags)));
#else
  // Byte i keeps only its bit i. The product then adds up all eight bytes in the highest one.
  constexpr u64 OWN_BITS = 0x8040201008040201;
  constexpr u64 EVERY_BYTE = 0x0101010101010101;
  u64 mask = 0;
  for (i64 lane = 0; lane < BYTE_LANES; lane += 8) {
    const u64 eight_flags = load_u64(reinterpret_cast<const u8*>(&flags) + lane);
    mask |= (((eight_flags & OWN_BITS) * EVERY_BYTE) >> 56) << lane;
  }
  return mask;
#endif
}

// Returns a mask whose bit i is set if `test` flags byte i of a block of BLOCK_BYTES. The test gets
// the address of a vector's worth of the block, and returns their `ByteFlags`.
template <class Test> u64 test_block(const u8* block, Test test) {
  u64 mask = 0;
  for (i64 offset = 0; offset < BLOCK_BYTES; offset += BYTE_LANES) {
    mask |= to_mask(test(block + offset)) << offset;
  }
  return mask;
}

}  // namespace NCE_ISA
