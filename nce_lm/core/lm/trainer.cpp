#include "lm/trainer.h"

namespace NCE_ISA {

Trainer::Trainer(TrainingSetup given_setup) : setup(std::move(given_setup)) {
  const TrainerSettings& settings = setup.settings;
  const i64 dim = settings.dim;
  const i64 vocab_size = len(setup.log_unigram);
  require(!settings.use_bf16 || has_fast_bf16());
  require(dim > 0 && dim % CACHE_LINE_FLOATS == 0);
  require(settings.window > 0 && settings.num_noise_samples > 0);
  require(settings.num_shards > 0 && settings.num_shards <= settings.num_sequences);
  setup.sampler.check();
  require(len(setup.sampler.base_probs) == vocab_size);
  require(settings.noise_source == DRAWN_FOR_TOKEN || setup.sampler.first_bigrams.empty());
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
  }
  work.resize(settings.num_shards);
  deal_dense_blocks();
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

// Cuts the dense parameters into blocks, and gives each block to the thread that has least so far.
void Trainer::deal_dense_blocks() {
  // These rows become columns of a transposed copy, where they fill one cache line. So no two
  // threads write to the same line.
  constexpr i64 ROWS_PER_BLOCK = CACHE_LINE_FLOATS;
  vector<i64> weights_dealt(work.size());
  for (i64 id = 0; id < len(setup.parameters); ++id) {
    if (id == GAMMA && !setup.settings.learns_gamma) {
      continue;
    }
    const DenseParameter& parameter = setup.parameters[id];
    for (i64 first_row = 0; first_row < parameter.num_rows; first_row += ROWS_PER_BLOCK) {
      const i64 num_rows = min(parameter.num_rows - first_row, ROWS_PER_BLOCK);
      const i64 thread = std::ranges::min_element(weights_dealt) - weights_dealt.begin();
      work[thread].dense_blocks.push_back({id, first_row, num_rows});
      weights_dealt[thread] += num_rows * parameter.num_columns;
    }
  }
}

double Trainer::step(const Batch& batch, i64 step_number, double dense_rate, float row_rate,
                     float total_row_decay) {
  const TrainerSettings& settings = setup.settings;
  const i64 num_tokens = settings.window * settings.num_sequences;
  const i64 vocab_size = len(setup.log_unigram);
  require(len(batch.inputs) == num_tokens && len(batch.targets) == num_tokens);
  require(len(batch.starts_history) == num_tokens && len(batch.positions) == num_tokens);
  require_within(batch.inputs, 0, vocab_size);
  require_within(batch.targets, 0, vocab_size);

  team->run([&](i64 thread) { work[thread].loss = shards[thread]->compute_gradients(batch); });

  const AdamStep adam_step(step_number, dense_rate, settings.weight_decay);
  const RmsPropStep rms_prop_step{.rate = row_rate, .total_decay = total_row_decay};
  team->run([&](i64 thread) {
    for (const DenseBlock& block : work[thread].dense_blocks) {
      update_dense_block(thread, block, adam_step);
    }
    update_tables(thread, rms_prop_step);
  });

  double loss = 0;
  for (const ThreadWork& thread_work : work) {
    loss += thread_work.loss;
  }
  return loss;
}

// The thread adds the other shards' gradients for the block to its own shard's.
void Trainer::update_dense_block(i64 thread, const DenseBlock& block, const AdamStep& adam_step) {
  const auto [id, first_row, num_rows] = block;
  DenseParameter& parameter = setup.parameters[id];
  const View gradient = shards[thread]->dense_gradients[id].from(first_row);
  for (i64 other = 0; other < len(shards); ++other) {
    if (other != thread) {
      // The block's rows are contiguous, along with their padding.
      add(gradient.data, shards[other]->dense_gradients[id][first_row],
          num_rows * gradient.row_stride);
    }
  }
  for (i64 row = 0; row < num_rows; ++row) {
    parameter.update_row(first_row + row, gradient[row], adam_step);
  }
  // These rows of the gradient have been used, so they serve as the workspace.
  parameter.refresh_operand(first_row, num_rows, gradient);
}

// The thread takes the gradients of the table rows that it owns, from every shard. A row's later
// gradients are added in place to the first that the thread meets.
void Trainer::update_tables(i64 thread, const RmsPropStep& rms_prop_step) {
  const i64 dim = setup.settings.dim;
  RowList& rows = work[thread].rows;
  vector<float*>& sums = work[thread].row_gradients;
  i64 num_gradients = 0;
  for (const auto& shard : shards) {
    num_gradients += len(shard->rows.gradients_by_owner[thread]);
  }
  rows.clear(num_gradients);
  sums.clear();
  for (const auto& shard : shards) {
    for (const auto [key, gradient] : shard->rows.gradients_by_owner[thread]) {
      const i64 index = rows.find_or_append(key);
      if (index == len(sums)) {
        sums.push_back(gradient);
      } else {
        add(sums[index], gradient, dim);
      }
    }
  }

  for (i64 index = 0; index < rows.size(); ++index) {
    const i64 upcoming_index = min(index + ROW_PREFETCH_DISTANCE, rows.size() - 1);
    const RowKey upcoming = rows[upcoming_index];
    prefetch_row(sums[upcoming_index], dim);
    prefetch_row(setup.vector_for(upcoming), dim);
    prefetch(setup.table_for(upcoming).row_state(upcoming.word()));
    const RowKey key = rows[index];
    setup.table_for(key).update_row(key.word(), sums[index], dim, rms_prop_step);
  }
}

}  // namespace NCE_ISA
