// Sums groups of a table's rows, and learns those rows. `embedding/bags.py` says what they are for.
#pragma once

#include "tables/embedding_table.h"

namespace NCE_ISA {

// Bag i has the rows rows[starts[i]:starts[i + 1]].
struct Bags {
  In<i32> starts;
  In<i32> rows;

  // Throws unless the bags fit a table with that many rows.
  Bags(In<i32> starts, In<i32> rows, i64 num_table_rows);

  i64 size() const { return len(starts) - 1; }
  In<i32> operator[](i64 bag) const {
    return rows.subspan(starts[bag], starts[bag + 1] - starts[bag]);
  }
};

// Writes the sum of each bag's rows to a row of `sums`, which is [bags, dim]. If it `normalises`,
// it scales each sum to a length of 1, unless that sum is zero.
void sum_bags(const EmbeddingTable& table, const Bags& bags, bool normalises, Out<float> sums);

// Takes an Adagrad step on a table of [rows, dim], given the [bags, dim] gradients of the bags'
// sums. `gradient_squares` has, for each row, the sum of its gradients' squared norms so far. A row
// for which that is infinite never moves.
void update_bagged_rows(Out<float> table, Out<float> gradient_squares, const Bags& bags,
                        In<float> gradients, float rate);

}  // namespace NCE_ISA
