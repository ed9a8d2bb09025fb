#include "lm/batch_shard.h"

namespace NCE_ISA {
namespace {

// Returns a pseudo-random number in [0, 1) for each of the LANES integers from `first` on.
Floats hash_to_uniform(i64 first) {
  Uints bits{};
  for (i64 lane = 0; lane < LANES; ++lane) {
    bits[lane] = lane;
  }
  bits += u32(first);
  for (const u32 factor : HASH_FACTORS) {
    bits = (bits ^ (bits >> 16)) * factor;
  }
  return to_floats(std::bit_cast<Ints>(bits >> 8)) * 0x1p-24F;
}

// Takes an LSTM through one token. On entry `gates` has the terms from the previous output, and on
// return it has the gates' activations. See lstm.h for the equations.
inline void forward_lstm_token(float* gates, const float* word_terms, const float* previous_cells,
                               float* cells, float* outputs, i64 dim) {
  const auto summed_terms = [&](i64 i) { return load(gates + i) + load(word_terms + i); };
  // The input gate and the forget gate lie side by side.
  for (i64 i = 0; i < 2 * dim; i += LANES) {
    store(gates + i, sigmoid(summed_terms(i)));
  }
  for (i64 i = 0; i < dim; i += LANES) {
    store(gates + CANDIDATE * dim + i, tanh(summed_terms(CANDIDATE * dim + i)));
    store(gates + OUTPUT_GATE * dim + i, sigmoid(summed_terms(OUTPUT_GATE * dim + i)));
  }
  for (i64 i = 0; i < dim; i += LANES) {
    const auto activation = [&](LstmGate gate) { return load(gates + gate * dim + i); };
    store(cells + i, activation(FORGET_GATE) * load(previous_cells + i) +
                         activation(INPUT_GATE) * activation(CANDIDATE));
    store(outputs + i, activation(OUTPUT_GATE) * tanh(load(cells + i)));
  }
}

// The reverse. It replaces the activations in `gates` by the gradients of their summed terms. On
// entry `d_cells` has the gradient from the next time step, and on return that for the previous.
inline void backward_lstm_token(float* gates, const float* previous_cells, const float* cells,
                                const float* d_outputs, float* d_cells, i64 dim) {
  for (i64 i = 0; i < dim; i += LANES) {
    const auto address = [&](LstmGate gate) { return gates + gate * dim + i; };
    const Floats input = load(address(INPUT_GATE));
    const Floats forget = load(address(FORGET_GATE));
    const Floats candidate = load(address(CANDIDATE));
    const Floats output = load(address(OUTPUT_GATE));
    const Floats tanh_cell = tanh(load(cells + i));
    const Floats d_tanh_cell = load(d_outputs + i) * output;
    const Floats d_cell = load(d_cells + i) + d_tanh_cell * (1 - tanh_cell * tanh_cell);
    store(address(INPUT_GATE), d_cell * candidate * input * (1 - input));
    store(address(FORGET_GATE), d_cell * load(previous_cells + i) * forget * (1 - forget));
    store(address(CANDIDATE), d_cell * input * (1 - candidate * candidate));
    store(address(OUTPUT_GATE), d_tanh_cell * tanh_cell * (1 - output));
    store(d_cells + i, d_cell * forget);
  }
}

}  // namespace

BatchShard::BatchShard(const TrainingSetup& setup, i64 shard_index)
    : setup(setup),
      settings(setup.settings),
      dim(settings.dim),
      range(settings, shard_index),
      // Two rows for each token, the noise, and some padding.
      rows(setup, 2 * range.num_tokens + max_noise_rows(setup, range) + CACHE_LINE_FLOATS),
      noise(make_shard_noise(range, rows)),
      input_rows(range.num_tokens),
      target_rows(range.num_tokens),
      word_terms(Matrix::with_odd_stride(range.num_tokens, NUM_WORD_BLOCKS * dim)),
      d_word_terms(Matrix::with_odd_stride(range.num_tokens, NUM_WORD_BLOCKS * dim)),
      lstm_gates(Matrix::with_odd_stride(range.num_tokens, NUM_LSTM_GATES * dim)),
      d_outputs(Matrix::with_odd_stride(range.num_tokens, dim)),
      outputs(Matrix::with_odd_stride(range.num_tokens + range.num_sequences, dim)),
      cells(Matrix::with_odd_stride(range.num_tokens + range.num_sequences, dim)),
      d_cells(range.num_sequences, dim),
      gate_inputs(setup.corpus, settings.window, range.num_sequences),
      dropped_outputs(Matrix::with_odd_stride(OUTPUT_BLOCK_SIZE, dim)),
      hidden(Matrix::with_odd_stride(OUTPUT_BLOCK_SIZE, dim)),
      d_hidden(Matrix::with_odd_stride(OUTPUT_BLOCK_SIZE, dim)),
      gate_inner(OUTPUT_BLOCK_SIZE, settings.gate_dim),
      d_gate_inner(OUTPUT_BLOCK_SIZE, settings.gate_dim),
      gate_logits(OUTPUT_BLOCK_SIZE, setup.corpus.gate_layout().num_components()) {
  for (const DenseParameter& parameter : setup.parameters) {
    const i64 num_rows = round_up(parameter.num_rows, TRANSPOSE_BLOCK);
    dense_gradients.push_back(Matrix::with_odd_stride(num_rows, parameter.num_columns));
  }
}

double BatchShard::compute_gradients(const Batch& new_batch) {
  batch = new_batch;
  loss = 0;
  for (Matrix& gradient : dense_gradients) {
    gradient.clear();
  }
  if (has_gate()) {
    gate_inputs.compute(&batch.positions[range.first_sequence], settings.num_sequences);
  }
  list_used_rows();
  rows.prepare_outputs();
  noise->prepare(batch);
  forward_inputs();
  forward_lstm();
  for (i64 first = 0; first < range.num_tokens; first += OUTPUT_BLOCK_SIZE) {
    run_output_block(first, min(range.num_tokens - first, OUTPUT_BLOCK_SIZE));
  }
  backward_lstm();
  backward_inputs();
  rows.sort_by_owner();
  return loss;
}

// Layers

inline void BatchShard::Linear::forward(View y, View addend, View x, i64 num_rows) const {
  parameter.operand.multiply_transposed(y, addend, x, num_rows, parameter.num_rows, num_inputs,
                                        first_column);
}

inline void BatchShard::Linear::backward(View d_x, View addend, View d_y, i64 num_rows) const {
  parameter.operand.multiply(d_x, addend, d_y, num_rows, parameter.num_rows, num_inputs,
                             first_column);
}

inline void BatchShard::Linear::add_gradient(View x, View d_y, i64 num_rows) const {
  add_product(use_bf16, gradient.from(0, first_column), d_y.transposed(), x, parameter.num_rows,
              num_rows, num_inputs);
}

inline BatchShard::Linear BatchShard::linear(ParameterId id) const {
  return {.parameter = setup.parameters[id],
          .gradient = dense_gradients[id],
          .first_column = 0,
          .num_inputs = setup.parameters[id].num_columns,
          .use_bf16 = settings.use_bf16};
}

// The half of the projection that reads the input word's vector.
inline BatchShard::Linear BatchShard::word_projection() const {
  Linear half = linear(PROJECTION);
  half.num_inputs = dim;
  return half;
}

// The half of the projection that reads the LSTM's output.
inline BatchShard::Linear BatchShard::output_projection() const {
  Linear half = word_projection();
  half.first_column = dim;
  return half;
}

void BatchShard::add_bias_gradient(ParameterId id, View d_y, i64 num_rows) {
  float* gradient = dense_gradients[id][0];
  const i64 num_columns = setup.parameters[id].num_columns;
  for (i64 row = 0; row < num_rows; ++row) {
    add(gradient, d_y[row], num_columns);
  }
}

// Applies dropout to the rows of `count` tokens. A mask is a hash of the element's index in the
// whole batch, so the backward pass can make the same mask again, and none is stored.
void BatchShard::apply_dropout(DropoutSite site, View to, View from, i64 first_token,
                               i64 count) const {
  const float rate = site == AT_INPUT ? settings.input_dropout : settings.output_dropout;
  const float scale = 1 / (1 - rate);
  for (i64 row = 0; row < count; ++row) {
    const i64 seed =
        batch.dropout_seed() + (2 * range.batch_indices[first_token + row] + site) * dim;
    for (i64 i = 0; i < dim; i += LANES) {
      store(to[row] + i,
            if_positive(hash_to_uniform(seed + i) - rate, load(from[row] + i) * scale));
    }
  }
}

// The forward pass

// An input word that recurs gets one row, and goes through the input weights once, which saves a
// fifth of the work. But with input dropout every token needs its own row, at the token's index.
void BatchShard::list_used_rows() {
  rows.list.clear(rows.max_rows);
  for (i64 token = 0; token < range.num_tokens; ++token) {
    const RowKey key = RowKey::input(batch.inputs[range.batch_indices[token]]);
    input_rows[token] =
        settings.input_dropout > 0 ? rows.list.append(key) : rows.list.find_or_append(key);
  }
  rows.num_inputs = rows.list.size();

  noise->list_rows(batch);
  for (i64 token = 0; token < range.num_tokens; ++token) {
    const RowKey key = RowKey::output(batch.targets[range.batch_indices[token]]);
    target_rows[token] = rows.list.find_or_append(key);
  }
}

// Computes each input row's terms for the LSTM's gates and for the hidden vector.
void BatchShard::forward_inputs() {
  if (settings.input_dropout > 0) {
    apply_dropout(AT_INPUT, rows.vectors, rows.vectors, 0, rows.num_inputs);
  }
  const View projected = word_terms.from(0, WORD_PROJECTION * dim);
  linear(LSTM_FROM_INPUT).forward(word_terms, bias(LSTM_BIAS), rows.vectors, rows.num_inputs);
  word_projection().forward(projected, bias(PROJECTION_BIAS), rows.vectors, rows.num_inputs);
  fill(d_word_terms.data, rows.num_inputs * d_word_terms.row_stride);
}

void BatchShard::forward_lstm() {
  const View carried_outputs{&setup.carried_outputs[range.first_sequence * dim], dim};
  const View carried_cells{&setup.carried_cells[range.first_sequence * dim], dim};
  for (i64 sequence = 0; sequence < range.num_sequences; ++sequence) {
    copy(outputs[sequence], carried_outputs[sequence], dim);
    copy(cells[sequence], carried_cells[sequence], dim);
  }
  const Linear from_hidden = linear(LSTM_FROM_HIDDEN);
  // Each pass is a time step, whose tokens start at `first`.
  for (i64 first = 0; first < range.num_tokens; first += range.num_sequences) {
    from_hidden.forward(lstm_gates.from(first), {}, outputs.from(first), range.num_sequences);
    for (i64 token = first; token < first + range.num_sequences; ++token) {
      const i64 next = token + range.num_sequences;
      if (batch.starts_history[range.batch_indices[token]] != 0) {
        // The state is reset. With gates of zero, no gradient passes back through it either.
        fill(lstm_gates[token], NUM_LSTM_GATES * dim);
        fill(outputs[next], dim);
        fill(cells[next], dim);
      } else {
        forward_lstm_token(lstm_gates[token], word_terms[input_rows[token]], cells[token],
                           cells[next], outputs[next], dim);
      }
    }
  }
  for (i64 sequence = 0; sequence < range.num_sequences; ++sequence) {
    copy(carried_outputs[sequence], outputs[range.num_tokens + sequence], dim);
    copy(carried_cells[sequence], cells[range.num_tokens + sequence], dim);
  }
}

// The output layer and the gate, in both directions

// Goes from the LSTM's outputs for `count` tokens to their losses, and back to `d_outputs`. On the
// way it adds to the gradients of the projection, the gate, and the noise and target rows.
void BatchShard::run_output_block(i64 first_token, i64 count) {
  View block_outputs = outputs.from(first_token + range.num_sequences);
  if (settings.output_dropout > 0) {
    apply_dropout(AT_OUTPUT, dropped_outputs, block_outputs, first_token, count);
    block_outputs = dropped_outputs;
  }
  for (i64 row = 0; row < count; ++row) {
    prefetch_row(rows.table_vector(target_rows[first_token + row]), dim);
    copy(hidden[row], word_terms[input_rows[first_token + row]] + WORD_PROJECTION * dim, dim);
  }
  output_projection().forward(hidden, hidden, block_outputs, count);
  noise->forward(hidden, first_token, count);
  if (has_gate()) {
    forward_gate(first_token, count);
  }

  for (i64 row = 0; row < count; ++row) {
    differentiate_token(first_token + row, row);
  }

  if (has_gate()) {
    backward_gate(first_token, count);
  }
  noise->backward(hidden, d_hidden, first_token, count);
  const View d_block_outputs = d_outputs.from(first_token);
  output_projection().backward(d_block_outputs, {}, d_hidden, count);
  output_projection().add_gradient(block_outputs, d_hidden, count);
  for (i64 row = 0; row < count; ++row) {
    add(d_word_terms[input_rows[first_token + row]] + WORD_PROJECTION * dim, d_hidden[row], dim);
  }
  if (settings.output_dropout > 0) {
    apply_dropout(AT_OUTPUT, d_block_outputs, d_block_outputs, first_token, count);
  }
}

void BatchShard::forward_gate(i64 first_token, i64 count) {
  const View features = gate_inputs.features.from(first_token);
  linear(GATE_FROM_COUNTS).forward(gate_inner, bias(GATE_INNER_BIAS), features, count);
  linear(GATE_FROM_HIDDEN).forward(gate_inner, gate_inner, hidden, count);
  apply_relu(gate_inner.data, count * gate_inner.row_stride);
  linear(GATE_OUTPUT).forward(gate_logits, bias(GATE_OUTPUT_BIAS), gate_inner, count);
}

// Adds the loss of a token, which is at that `row` of the output block. It replaces the token's
// noise scores and gate logits by their gradients, adds to the gradients of gamma and of the
// target's vector, and starts the token's row of `d_hidden`.
inline void BatchShard::differentiate_token(i64 token, i64 row) {
  const i64 target_row = target_rows[token];
  const float* target_vector = rows.table_vector(target_row);
  const float score = dot(hidden[row], target_vector, dim) + rows.score_offsets[target_row];
  const auto [token_noise, target_correction, target_index] = noise->for_token(token, target_row);
  const NceTarget target{
      .score = score, .delta = score - target_correction, .noise_index = target_index};
  float* noise_row = noise->products[row];
  const NceLoss nce =
      compute_nce_loss(settings.objective, settings.log_z_penalty, token_noise, noise_row, target);

  const auto batch_tokens = double(settings.window * settings.num_sequences);
  const double nce_weight =
      has_gate() ? differentiate_mixture(token, row, float(nce.target_prob)) : 1;
  const double weight = nce_weight / batch_tokens;
  const auto d_target_score = float(weight * nce.target_gradient);
  const auto noise_factor = float(weight * nce.noise_factor);
  Floats d_noise_total{};
  for (i64 i = 0; i < token_noise.size; i += LANES) {
    const Floats d_noise_scores = load(noise_row + i) * noise_factor;
    store(noise_row + i, d_noise_scores);
    d_noise_total += d_noise_scores;
  }
  // Gamma is subtracted from every score.
  dense_gradients[GAMMA][0][0] -= reduce_sum(d_noise_total) + d_target_score;
  add(rows.gradients[target_row], hidden[row], dim, d_target_score);
  fill(d_hidden[row], dim);
  add(d_hidden[row], target_vector, dim, d_target_score);
  loss += nce.loss / batch_tokens;

  const double penalty = settings.activation_penalty / double(dim) / batch_tokens;
  if (penalty > 0) {
    loss += penalty * dot(hidden[row], hidden[row], dim);
    add(d_hidden[row], hidden[row], dim, float(2 * penalty));
  }
}

// Replaces a token's gate logits by the gradients of -ln(the mixture's probability), in which
// `softmax_prob` counts as a constant.
//
// The softmax learns from its NCE loss instead, and this returns that loss's weight. The exact
// gradient would weight it by the softmax posterior. The weight has a minimum, since the counts are
// good from the start, and would otherwise leave the softmax little to learn from.
//
// Let each component have odds o, relative to the softmax's, and give the token the probability p.
// The mixture is then Σ o·p / Σ o, and a logit's gradient is o / Σ o - o·p / Σ o·p.
inline double BatchShard::differentiate_mixture(i64 token, i64 row, float softmax_prob) {
  const i64 padded_components = gate_logits.row_stride;  // The padding has a presence of 0.
  float* logits = gate_logits[row];
  const float* presences = gate_inputs.presences[token];
  const float* probs = gate_inputs.probs[token];
  const float softmax_logit = logits[SOFTMAX_COMPONENT];
  Floats odds_sums{};
  Floats observed_terms{};  // Σ o·p without the softmax, whose entry in `probs` is 0
  for (i64 i = 0; i < padded_components; i += LANES) {
    const Floats odds = exp(load(logits + i) - softmax_logit) * load(presences + i);
    store(logits + i, odds);
    odds_sums += odds;
    observed_terms += odds * load(probs + i);
  }
  const float total_odds = reduce_sum(odds_sums);
  const float total_terms = reduce_sum(observed_terms) + softmax_prob;

  const float token_weight = 1 / float(settings.window * settings.num_sequences);
  for (i64 i = 0; i < padded_components; i += LANES) {
    const Floats odds = load(logits + i);
    store(logits + i, odds * (1 / total_odds - load(probs + i) / total_terms) * token_weight);
  }
  logits[SOFTMAX_COMPONENT] = (1 / total_odds - softmax_prob / total_terms) * token_weight;

  // The softmax posterior is softmax_prob / total_terms.
  const double min_weight = settings.min_softmax_weight;
  return min_weight + (1 - min_weight) * softmax_prob / total_terms;
}

// Adds to the gradients of the gate's parameters, and to `d_hidden`.
void BatchShard::backward_gate(i64 first_token, i64 count) {
  const View d_logits = gate_logits;
  linear(GATE_OUTPUT).add_gradient(gate_inner, d_logits, count);
  add_bias_gradient(GATE_OUTPUT_BIAS, d_logits, count);
  linear(GATE_OUTPUT).backward(d_gate_inner, {}, d_logits, count);
  // The ReLU passes a gradient only where its output was positive.
  for (i64 i = 0; i < count * gate_inner.row_stride; i += LANES) {
    float* d_inner = d_gate_inner.data + i;
    store(d_inner, if_positive(load(gate_inner.data + i), load(d_inner)));
  }
  const View features = gate_inputs.features.from(first_token);
  linear(GATE_FROM_COUNTS).add_gradient(features, d_gate_inner, count);
  add_bias_gradient(GATE_INNER_BIAS, d_gate_inner, count);
  linear(GATE_FROM_HIDDEN).add_gradient(hidden, d_gate_inner, count);
  linear(GATE_FROM_HIDDEN).backward(d_hidden, d_hidden, d_gate_inner, count);
}

// The backward pass

// Backpropagates through time, from `d_outputs` to `d_word_terms`. It stops at the window's start.
void BatchShard::backward_lstm() {
  const Linear from_hidden = linear(LSTM_FROM_HIDDEN);
  const View d_gates = lstm_gates;
  d_cells.clear();
  for (i64 first = range.num_tokens - range.num_sequences; first >= 0;
       first -= range.num_sequences) {
    for (i64 sequence = 0; sequence < range.num_sequences; ++sequence) {
      const i64 token = first + sequence;
      backward_lstm_token(lstm_gates[token], cells[token], cells[token + range.num_sequences],
                          d_outputs[token], d_cells[sequence], dim);
      add(d_word_terms[input_rows[token]], d_gates[token], NUM_LSTM_GATES * dim);
    }
    if (first > 0) {
      const View d_previous_outputs = d_outputs.from(first - range.num_sequences);
      from_hidden.backward(d_previous_outputs, d_previous_outputs, d_gates.from(first),
                           range.num_sequences);
    }
  }
  from_hidden.add_gradient(outputs, d_gates, range.num_tokens);
}

// Goes from `d_word_terms` to the gradients of the input rows and of the weights that read them.
void BatchShard::backward_inputs() {
  const View d_projected = d_word_terms.from(0, WORD_PROJECTION * dim);
  linear(LSTM_FROM_INPUT).backward(rows.gradients, {}, d_word_terms, rows.num_inputs);
  word_projection().backward(rows.gradients, rows.gradients, d_projected, rows.num_inputs);
  linear(LSTM_FROM_INPUT).add_gradient(rows.vectors, d_word_terms, rows.num_inputs);
  word_projection().add_gradient(rows.vectors, d_projected, rows.num_inputs);
  add_bias_gradient(LSTM_BIAS, d_word_terms, rows.num_inputs);
  add_bias_gradient(PROJECTION_BIAS, d_projected, rows.num_inputs);
  if (settings.input_dropout > 0) {
    apply_dropout(AT_INPUT, rows.gradients, rows.gradients, 0, rows.num_inputs);
  }
}

}  // namespace NCE_ISA
