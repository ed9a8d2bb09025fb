#include "embedding/bags.h"

#include <cmath>

namespace NCE_ISA {

Bags::Bags(In<i32> starts, In<i32> rows, i64 num_table_rows) : starts(starts), rows(rows) {
  require(!starts.empty() && std::ranges::is_sorted(starts));
  require_within(starts, 0, len(rows) + 1);
  require_within(rows, 0, num_table_rows);
}

void sum_bags(const EmbeddingTable& table, const Bags& bags, bool normalises, Out<float> sums) {
  constexpr i64 MAX_ROWS_AT_ONCE = 16;
  constexpr i64 PREFETCH_DISTANCE = 16;
  const i64 dim = table.dim();
  require(len(sums) == bags.size() * dim);
  AlignedFloats sum(padded(dim));
  std::array<WeightedRow, MAX_ROWS_AT_ONCE> terms;
  for (i64 bag = 0; bag < bags.size(); ++bag) {
    fill(sum.data(), dim);
    const In<i32> rows = bags[bag];
    for (i64 first = 0; first < len(rows); first += MAX_ROWS_AT_ONCE) {
      const i64 count = min(len(rows) - first, MAX_ROWS_AT_ONCE);
      for (i64 i = 0; i < count; ++i) {
        terms[i] = {rows[first + i], 1};
      }
      const i64 upcoming =
          min(bags.starts[bag] + first + PREFETCH_DISTANCE, len(bags.rows) - count);
      table.prefetch_rows(bags.rows.subspan(upcoming, count));
      table.add_loaded_rows(In<WeightedRow>(terms).first(count), sum.data());
    }
    const float squared_length = normalises ? dot(sum.data(), sum.data(), dim) : 0;
    const float factor = squared_length > 0 ? 1 / std::sqrt(squared_length) : 1;
    for (i64 column = 0; column < dim; ++column) {
      sums[bag * dim + column] = factor * sum[column];
    }
  }
}

void update_bagged_rows(Out<float> table, Out<float> gradient_squares, const Bags& bags,
                        In<float> gradients, float rate) {
  const i64 dim = len(table) / max<i64>(len(gradient_squares), 1);
  require(len(table) == len(gradient_squares) * dim && len(gradients) == bags.size() * dim);

  // Each distinct row gets a *slot*, in which its gradient is added up.
  vector<i32> slot_by_row(gradient_squares.size(), NONE);
  vector<i32> used_rows;
  for (const i32 row : bags.rows) {
    if (slot_by_row[row] == NONE && std::isfinite(gradient_squares[row])) {
      slot_by_row[row] = i32(used_rows.size());
      used_rows.push_back(row);
    }
  }
  const Matrix row_gradients(len(used_rows), dim);
  AlignedFloats bag_gradient(padded(dim));
  for (i64 bag = 0; bag < bags.size(); ++bag) {
    std::copy_n(gradients.begin() + bag * dim, dim, bag_gradient.begin());
    for (const i32 row : bags[bag]) {
      if (slot_by_row[row] != NONE) {
        add(row_gradients[slot_by_row[row]], bag_gradient.data(), dim);
      }
    }
  }

  constexpr float EPSILON = 1e-12F;
  for (i64 slot = 0; slot < len(used_rows); ++slot) {
    const i64 row = used_rows[slot];
    const float* gradient = row_gradients[slot];
    gradient_squares[row] += dot(gradient, gradient, dim);
    const float step = rate / std::sqrt(gradient_squares[row] + EPSILON);
    for (i64 column = 0; column < dim; ++column) {
      table[row * dim + column] -= step * gradient[column];
    }
  }
}

}  // namespace NCE_ISA
