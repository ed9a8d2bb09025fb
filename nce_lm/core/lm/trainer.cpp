#include "lm/trainer.h"

#include <numeric>

namespace NCE_ISA {
namespace {

// Returns the thread that updates a table row, by a hash of its key.
i64 owner_of_row(RowKey key, i64 num_threads) {
  const u32 hash = u32(key.packed) * HASH_FACTORS[2];
  return (i64{hash} * num_threads) >> 32;
}

}  // namespace

Trainer::Trainer(TrainingSetup given_setup) : setup(std::move(given_setup)) {
  const TrainerSettings& settings = setup.settings;
  const i64 dim = settings.dim;
  const i64 vocab_size = len(setup.log_unigram);
  require(!settings.use_bf16 || has_fast_bf16());
  require(dim > 0 && dim % CACHE_LINE_FLOATS == 0);
  require(settings.window > 0 && settings.num_noise_samples > 0);
  require(settings.num_shards > 0 && settings.num_shards <= settings.num_sequences);
  require(len(setup.log_noise_probs) == vocab_size);
  require(len(setup.carried_outputs) == settings.num_sequences * dim);
  require(len(setup.carried_cells) == settings.num_sequences * dim);
  require(!setup.tables.empty());
  for (const TableParameter& table : setup.tables) {
    require(len(table.vectors) == vocab_size * dim);
    require(len(table.row_states) == vocab_size * TableParameter::ROW_STATE_SIZE);
  }
  set_parameter_shapes();

  for (i64 index = 0; index < settings.num_shards; ++index) {
    shards.push_back(std::make_unique<BatchShard>(setup, index));
    row_sums.push_back({RowList(shards.back()->max_rows * settings.num_shards), {}});
  }
  team = std::make_unique<ThreadTeam>(settings.num_shards);
}

Trainer::~Trainer() {
  // A fork does not have the team's threads, so joining them would hang. The team is leaked.
  if (team->is_in_forked_process()) {
    std::ignore = team.release();
  }
}

void Trainer::set_parameter_shapes() {
  const bool has_gate = setup.corpus.trie != nullptr;
  require(len(setup.parameters) == (has_gate ? GATE_OUTPUT_BIAS : PROJECTION_BIAS) + 1);
  const auto set_shape = [&](ParameterId id, i64 num_rows, i64 num_columns) {
    setup.parameters[id].set_shape(num_rows, num_columns, setup.settings.use_bf16);
  };
  const i64 dim = setup.settings.dim;
  set_shape(GAMMA, 1, 1);
  set_shape(LSTM_FROM_INPUT, NUM_LSTM_GATES * dim, dim);
  set_shape(LSTM_FROM_HIDDEN, NUM_LSTM_GATES * dim, dim);
  set_shape(LSTM_BIAS, 1, NUM_LSTM_GATES * dim);
  set_shape(PROJECTION, dim, 2 * dim);
  set_shape(PROJECTION_BIAS, 1, dim);
  if (has_gate) {
    const GateLayout layout = setup.corpus.gate_layout();
    set_shape(GATE_FROM_COUNTS, setup.settings.gate_dim, layout.num_features());
    set_shape(GATE_INNER_BIAS, 1, setup.settings.gate_dim);
    set_shape(GATE_FROM_HIDDEN, setup.settings.gate_dim, dim);
    set_shape(GATE_OUTPUT, layout.num_components(), setup.settings.gate_dim);
    set_shape(GATE_OUTPUT_BIAS, 1, layout.num_components());
  }
}

double Trainer::step(const Batch& batch, i64 step_number, double dense_rate, float row_rate,
                     float total_row_decay) {
  const TrainerSettings& settings = setup.settings;
  const i64 num_tokens = settings.window * settings.num_sequences;
  const i64 vocab_size = len(setup.log_unigram);
  require(len(batch.inputs) == num_tokens && len(batch.targets) == num_tokens);
  require(len(batch.starts_history) == num_tokens && len(batch.positions) == num_tokens);
  require(len(batch.noise) == settings.num_noise_samples);
  require_within(batch.inputs, 0, vocab_size);
  require_within(batch.targets, 0, vocab_size);
  require_within(batch.noise, 0, vocab_size);

  vector<double> losses(shards.size());
  team->run([&](i64 thread) { losses[thread] = shards[thread]->compute_gradients(batch); });

  const AdamStep adam_step(step_number, dense_rate, settings.weight_decay);
  const RmsPropStep rms_prop_step{.rate = row_rate, .total_decay = total_row_decay};
  team->run([&](i64 thread) {
    update_dense_parameters(thread, adam_step);
    update_tables(thread, rms_prop_step);
  });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

// Each thread takes a range of every parameter's rows. It adds the other shards' gradients for
// those rows to its own shard's.
void Trainer::update_dense_parameters(i64 thread, const AdamStep& adam_step) {
  // These rows become columns of a transposed copy, where they fill one cache line. So no two
  // threads write to the same line.
  constexpr i64 ROWS_PER_BLOCK = CACHE_LINE_FLOATS;
  const i64 num_threads = len(shards);
  for (i64 id = 0; id < len(setup.parameters); ++id) {
    if (id == GAMMA && !setup.settings.learns_gamma) {
      continue;
    }
    DenseParameter& parameter = setup.parameters[id];
    const View gradient = shards[thread]->dense_gradients[id];
    const i64 num_blocks = ceil_div(parameter.num_rows, ROWS_PER_BLOCK);
    const i64 first_block = num_blocks * thread / num_threads;
    const i64 end_block = num_blocks * (thread + 1) / num_threads;
    for (i64 block = first_block; block < end_block; ++block) {
      const i64 first_row = block * ROWS_PER_BLOCK;
      const i64 num_rows = min(parameter.num_rows - first_row, ROWS_PER_BLOCK);
      for (i64 row = first_row; row < first_row + num_rows; ++row) {
        for (i64 other = 0; other < num_threads; ++other) {
          if (other != thread) {
            add(gradient[row], shards[other]->dense_gradients[id][row], parameter.num_columns);
          }
        }
        parameter.update_row(row, gradient[row], adam_step);
      }
      // These rows of the gradient have been used, so they serve as the workspace.
      parameter.refresh_operand(first_row, num_rows, gradient.from(first_row));
    }
  }
}

// Each thread goes through the table rows that every shard used, and takes those that it owns. A
// row's later gradients are added in place to the first that the thread meets.
void Trainer::update_tables(i64 thread, const RmsPropStep& rms_prop_step) {
  const i64 dim = setup.settings.dim;
  const i64 num_threads = len(shards);
  const bool is_tied = len(setup.tables) == 1;
  auto& [rows, gradients] = row_sums[thread];
  rows.clear();
  gradients.clear();
  for (const auto& shard : shards) {
    for (i64 index = 0; index < shard->used_rows.size(); ++index) {
      const RowKey used = shard->used_rows[index];
      const RowKey key = is_tied ? RowKey::input(used.word()) : used;
      if (owner_of_row(key, num_threads) != thread) {
        continue;
      }
      const i64 sum_index = rows.find_or_append(key);
      if (sum_index == len(gradients)) {
        gradients.push_back(shard->row_gradients[index]);
      } else {
        add(gradients[sum_index], shard->row_gradients[index], dim);
      }
    }
  }

  for (i64 index = 0; index < rows.size(); ++index) {
    const RowKey upcoming = rows[min(index + ROW_PREFETCH_DISTANCE, rows.size() - 1)];
    prefetch_row(setup.vector_for(upcoming), dim);
    prefetch(setup.table_for(upcoming).row_state(upcoming.word()));
    const RowKey key = rows[index];
    setup.table_for(key).update_row(key.word(), gradients[index], dim, rms_prop_step);
  }
}

}  // namespace NCE_ISA
