#include "vectors/bags.h"

namespace NCE_ISA {

void add_bags(Out<float> sums, In<u8> table, i64 dim, In<i32> starts, In<i32> rows) {
  const i64 num_bags = len(starts) - 1;
  const i64 row_bytes = dim * i64(sizeof(float));
  require(dim > 0 && len(sums) == num_bags * dim && std::ranges::is_sorted(starts));
  require_within(starts, 0, len(rows) + 1);
  require_within(rows, 0, len(table) / row_bytes);
  for (i64 bag = 0; bag < num_bags; ++bag) {
    float* const sum = &sums[bag * dim];
    for (i64 entry = starts[bag]; entry < starts[bag + 1]; ++entry) {
      const u8* const row = &table[rows[entry] * row_bytes];
      for (i64 column = 0; column < dim; ++column) {
        float number = 0;
        std::memcpy(&number, row + column * sizeof number, sizeof number);
        sum[column] += number;
      }
    }
  }
}

}  // namespace NCE_ISA
