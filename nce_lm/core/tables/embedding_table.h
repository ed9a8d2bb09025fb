// A stored table of vectors, which may be quantised. It is read where it is mapped, with no copy.
#pragma once

#include "simd/matrix.h"

namespace NCE_ISA {

// The rows are split into consecutive *tiers*, each with its own precision, so that an exported
// model can spend fewer bits on rarer words. A table that is not quantised is one tier of 32 bits.
class EmbeddingTable {
 public:
  // With 32 bits, `codes` holds the floats themselves. With 0 bits, every row is `mean`. With 8, 4
  // or 2 bits, element i of a row is mean[i] + scales[row] · (code - (2^bits - 1) / 2).
  //
  // Narrow codes are packed so that a vector of neighbouring elements can be unpacked by one shift.
  // In a row of n bytes, the lowest bits of the bytes hold elements 0 to n - 1, the next bits hold
  // elements n to 2n - 1, and so on.
  struct Tier {
    i64 num_rows;
    i64 bits;
    In<u8> codes;      // [num_rows, bytes in a row]
    In<float> scales;  // [num_rows]
    In<float> mean;    // [dim]
  };

  EmbeddingTable(const vector<Tier>& tiers, i64 num_rows, i64 dim);

  i64 num_rows() const { return row_count; }
  i64 dim() const { return row_size; }

  // Writes a row's `dim` floats to `to`, and leaves any padding after them as it is.
  void read_row(i64 row, float* to) const;
  // Does the same for several rows, which go to consecutive rows of `to`.
  void read_rows(In<i32> rows, View to) const;
  // Adds the weighted sum of some rows to the `dim` floats at `to`.
  void add_rows(In<WeightedRow> rows, float* to) const;
  // Does the same without prefetching, for a caller that has seen to that.
  void add_loaded_rows(In<WeightedRow> rows, float* to) const;
  void prefetch_rows(In<i32> rows) const;
  void prefetch_weighted_rows(In<WeightedRow> rows) const;

 private:
  struct Location {
    const Tier& tier;
    i64 index;  // of the row within the tier
  };
  Location locate(i64 row) const;
  void prefetch_in_tier(const Tier& tier, i64 index) const;
  i64 bytes_per_row(const Tier& tier) const { return ceil_div(row_size * tier.bits, 8); }
  template <bool ACCUMULATES> void decode_row(i64 row, float weight, float* to) const;
  template <i64 NUM_VECTORS>
  void add_8_bit_columns(In<WeightedRow> rows, i64 first_column, float* to) const;
  void add_float_rows(In<WeightedRow> rows, float* to) const;

  vector<Tier> tiers;
  i64 row_count;
  i64 row_size;
};

}  // namespace NCE_ISA
