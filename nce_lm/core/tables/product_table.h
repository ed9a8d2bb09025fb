// The input table of a fastText model that has been quantised, read without decompressing it.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Product quantisation cuts each row into parts of `part_width` numbers, of which the last may be
// narrower. A byte for each part picks one of that part's 256 centroids.
class ProductTable {
 public:
  // `codes` is [rows, parts]. `centroids` has a [256, width] block for each part. If the rows'
  // lengths were quantised too, `norm_codes` picks one of the 256 `norms` for each row.
  ProductTable(i64 dim, i64 part_width, In<u8> codes, In<float> centroids, In<u8> norm_codes,
               In<float> norms);

  // Adds the weighted rows to the `dim` numbers at `to`.
  void add_loaded_rows(In<WeightedRow> rows, float* to) const;
  void prefetch_weighted_rows(In<WeightedRow> rows) const;
  vector<float> decompress() const;  // [rows, dim]

  i64 dim;
  i64 num_rows;

 private:
  template <i64 KNOWN_WIDTH> void add_row(WeightedRow row, float* to) const;

  i64 part_width;
  i64 num_parts;
  In<u8> codes;
  In<float> centroids;
  In<u8> norm_codes;
  In<float> norms;
};

}  // namespace NCE_ISA
