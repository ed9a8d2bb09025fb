#include "lm/used_rows.h"

namespace NCE_ISA {
namespace {

// Returns the thread that updates a table row, by a hash of its key.
i64 owner_of_row(RowKey key, i64 num_threads) {
  const u32 hash = u32(key.packed) * HASH_FACTORS[2];
  return (i64{hash} * num_threads) >> 32;
}

}  // namespace

UsedRows::UsedRows(const TrainingSetup& setup, i64 max_rows)
    : setup(setup),
      max_rows(max_rows),
      vectors(Matrix::with_odd_stride(max_rows, setup.settings.dim)),
      gradients(Matrix::with_odd_stride(max_rows, setup.settings.dim)),
      score_offsets(max_rows),
      gradients_by_owner(setup.settings.num_shards) {}

void UsedRows::gather() {
  const i64 dim = setup.settings.dim;
  const i64 num_rows = list.size();
  const float gamma = setup.parameters[GAMMA].weights[0];
  for (i64 row = 0; row < num_rows; ++row) {
    const RowKey upcoming = list[min(row + ROW_PREFETCH_DISTANCE, num_rows - 1)];
    prefetch_row(setup.vector_for(upcoming), dim);
    copy(vectors[row], setup.vector_for(list[row]), dim);
    if (row >= num_inputs) {
      score_offsets[row] = setup.log_unigram[list[row].word()] - gamma;
      fill(gradients[row], dim);
    }
  }
}

void UsedRows::sort_by_owner() {
  for (vector<RowGradient>& owned : gradients_by_owner) {
    owned.clear();
  }
  const bool is_tied = len(setup.tables) == 1;
  const i64 num_threads = len(gradients_by_owner);
  for (i64 row = 0; row < list.size(); ++row) {
    const RowKey key = is_tied ? RowKey::input(list[row].word()) : list[row];
    gradients_by_owner[owner_of_row(key, num_threads)].push_back({key, gradients[row]});
  }
}

}  // namespace NCE_ISA
