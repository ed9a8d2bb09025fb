// The training step of a one-layer LSTM under NCE. `lm/training/step.py` is its reference in torch.
//
// A step has two rounds. In the first, each thread computes the gradients of a *shard* of the
// batch's sequences (batch_shard.h). In the second, each thread sums the shards' gradients for its
// own portion of the weights, and updates those. It sums them in a fixed order, so the result does
// not depend on timing.
#pragma once

#include <memory>

#include "lm/batch_shard.h"
#include "training/thread_team.h"

namespace NCE_ISA {

class Trainer {
 public:
  explicit Trainer(TrainingSetup given_setup);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // Updates the weights and the recurrent state in place, and returns the batch's mean loss.
  //
  // `step_number` counts from 1. `dense_rate` and `row_rate` are the learning rates of the dense
  // weights and of the tables. `total_row_decay` is as `RmsPropStep::total_decay`.
  double step(const Batch& batch, i64 step_number, double dense_rate, float row_rate,
              float total_row_decay);

 private:
  // Some consecutive rows of a dense parameter, which one thread updates.
  struct DenseBlock {
    i64 parameter_id;
    i64 first_row;
    i64 num_rows;
  };

  // What belongs to one thread. Each is on its own cache lines.
  struct alignas(CACHE_LINE_BYTES) ThreadWork {
    double loss = 0;  // of its shard
    vector<DenseBlock> dense_blocks;
    // The distinct table rows that it updates in this step, and each one's summed gradient.
    RowList rows;
    vector<float*> row_gradients;
  };

  void set_parameter_shapes();
  void deal_dense_blocks();
  void update_dense_block(i64 thread, const DenseBlock& block, const AdamStep& adam_step);
  void update_tables(i64 thread, const RmsPropStep& rms_prop_step);

  TrainingSetup setup;
  vector<std::unique_ptr<BatchShard>> shards;
  vector<ThreadWork> work;
  std::unique_ptr<ThreadTeam> team;
};

}  // namespace NCE_ISA
