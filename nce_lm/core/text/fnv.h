// The hash function by which fastText finds the buckets of words and of character n-grams.
#pragma once

#include "common.h"

namespace NCE_ISA {

constexpr u32 FNV_BASIS = 2166136261;  // the hash of an empty text
constexpr u32 FNV_PRIME = 16777619;

// Adds a byte to a hash. This is fastText's version of 32-bit FNV-1a, which takes bytes as signed.
inline u32 extend_fnv(u32 hash, char byte) { return (hash ^ u32(int8_t(byte))) * FNV_PRIME; }

}  // namespace NCE_ISA
