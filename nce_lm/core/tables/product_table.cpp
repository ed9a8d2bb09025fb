#include "tables/product_table.h"

namespace NCE_ISA {
namespace {

constexpr i64 NUM_CENTROIDS = 256;
constexpr i64 USUAL_WIDTH = 2;  // fastText's default

}  // namespace

ProductTable::ProductTable(i64 dim, i64 part_width, In<u8> codes, In<float> centroids,
                           In<u8> norm_codes, In<float> norms)
    : dim(dim),
      part_width(part_width),
      codes(codes),
      centroids(centroids),
      norm_codes(norm_codes),
      norms(norms) {
  require(dim > 0 && part_width > 0 && len(centroids) == NUM_CENTROIDS * dim);
  num_parts = (dim + part_width - 1) / part_width;
  num_rows = len(codes) / num_parts;
  require(len(codes) == num_rows * num_parts);
  require(norms.empty() || (len(norms) == NUM_CENTROIDS && len(norm_codes) == num_rows));
}

// KNOWN_WIDTH is `part_width` if the compiler is to know it, and otherwise 0.
template <i64 KNOWN_WIDTH>
inline void ProductTable::add_row(WeightedRow row, float* __restrict to) const {
  const i64 width = KNOWN_WIDTH > 0 ? KNOWN_WIDTH : part_width;
  const float factor = norms.empty() ? row.weight : row.weight * norms[norm_codes[row.row]];
  const u8* row_codes = &codes[row.row * num_parts];
  const auto add_part = [&](i64 part, i64 size) {
    const float* centroid = &centroids[part * width * NUM_CENTROIDS + row_codes[part] * size];
    for (i64 i = 0; i < size; ++i) {
      to[part * width + i] += factor * centroid[i];
    }
  };
  const i64 whole_parts = dim / width;
  for (i64 part = 0; part < whole_parts; ++part) {
    add_part(part, width);
  }
  if (whole_parts < num_parts) {
    add_part(whole_parts, dim % width);
  }
}

vector<float> ProductTable::decompress() const {
  vector<float> table(num_rows * dim);
  for (i64 row = 0; row < num_rows; ++row) {
    add_row<0>({i32(row), 1}, &table[row * dim]);
  }
  return table;
}

void ProductTable::prefetch_weighted_rows(In<WeightedRow> rows) const {
  for (const WeightedRow row : rows) {
    for (i64 part = 0; part < num_parts; part += CACHE_LINE_BYTES) {
      prefetch(&codes[row.row * num_parts + part]);
    }
  }
}

void ProductTable::add_loaded_rows(In<WeightedRow> rows, float* to) const {
  for (const WeightedRow row : rows) {
    if (part_width == USUAL_WIDTH) {
      add_row<USUAL_WIDTH>(row, to);
    } else {
      add_row<0>(row, to);
    }
  }
}

}  // namespace NCE_ISA
