#include "lm/network.h"

#include <array>
#include <numeric>

#include "lm/lstm.h"

namespace NCE_ISA {
namespace {

// The lines that take each step of an LSTM together, so that a step is a product of matrices.
constexpr i64 MAX_SLOTS = 24;
constexpr i64 MAX_NETWORK_SIZE = 1 << 20;  // a bound on dim and span, so that no size overflows

// Bounds on the words whose input terms are computed in advance.
constexpr i64 MAX_FREQUENT_WORDS = 4096;
constexpr i64 MAX_FREQUENT_WORD_BYTES = 8 << 20;

// The next three functions take one step of one line. Each has a loop over the lines to itself,
// since the processor overlaps short chains of dependent instructions better than one long chain.

// Adds the two sets of terms, each of NUM_LSTM_GATES blocks of `width`, and takes their powers.
//
// The weights were scaled so that 2 to the power of a gate's terms is e^-x for a sigmoid, which is
// then 1 / (1 + e^-x), and e^-2x for the tanh, which is then (1 - e^-2x) / (1 + e^-2x). That lets
// two gates share one division.
inline void exponentiate_terms(const float* input_terms, float* hidden_terms, i64 width) {
  for (i64 i = 0; i < NUM_LSTM_GATES * width; i += LANES) {
    store(hidden_terms + i, exp2(load(hidden_terms + i) + load(input_terms + i)));
  }
}

// cells = sigmoid(forget gate) · previous cells + sigmoid(input gate) · tanh(candidate)
inline void compute_cells(const float* powers, const float* previous_cells, float* cells,
                          i64 width) {
  for (i64 i = 0; i < width; i += LANES) {
    const Floats exp_input = load(powers + INPUT_GATE * width + i);
    const Floats exp_forget = load(powers + FORGET_GATE * width + i);
    const Floats exp_candidate = load(powers + CANDIDATE * width + i);
    const Floats remembered = load(previous_cells + i) / (1 + exp_forget);
    const Floats written = (1 - exp_candidate) / ((1 + exp_input) * (1 + exp_candidate));
    store(cells + i, remembered + written);
  }
}

// outputs = sigmoid(output gate) · tanh(cells)
inline void compute_outputs(const float* powers, const float* cells, float* outputs, i64 width) {
  for (i64 i = 0; i < width; i += LANES) {
    const Floats exp_output = load(powers + OUTPUT_GATE * width + i);
    const Floats exp_cell = exp2(-2 * LOG2_E * load(cells + i));
    store(outputs + i, (1 - exp_cell) / ((1 + exp_output) * (1 + exp_cell)));
  }
}

}  // namespace

Network::Network(const WeightReader& read_weight, EmbeddingTable input_table, i64 vocab_size,
                 i64 dim, i64 num_layers, i64 span)
    : dim(dim),
      padded_dim(padded(dim)),
      num_layers(num_layers),
      span(span),
      input_table(std::move(input_table)) {
  const bool is_lstm = num_layers > 0 && span == 0;
  const bool is_log_bilinear = num_layers == 0 && span > 0;
  require(is_lstm || is_log_bilinear);
  require(dim > 0 && dim < MAX_NETWORK_SIZE && span < MAX_NETWORK_SIZE);

  // The stored projection is [dim, num_blocks · dim], with a block for each vector that it reads.
  const i64 num_blocks = is_lstm ? 2 : span;
  const In<float> weights = read_weight("network.projection.weight", dim * num_blocks * dim);
  const In<float> biases = read_weight("network.projection.bias", dim);
  // Every block gets the biases, but only those of block 0 are ever added.
  const auto copy_projection_block = [&](i64 block, LinearLayer& to, i64 first_output) {
    for (i64 output = 0; output < dim; ++output) {
      to.bias(first_output + output) = biases[output];
      for (i64 input = 0; input < dim; ++input) {
        to.weight(input, first_output + output) =
            weights[(output * num_blocks + block) * dim + input];
      }
    }
  };
  for (i64 block = is_lstm ? 1 : 0; block < num_blocks; ++block) {
    LinearLayer& projection = projections.emplace_back(dim, padded_dim);
    copy_projection_block(block, projection, 0);
    projection.quantise();
  }
  if (is_lstm) {
    for (i64 layer = 0; layer < num_layers; ++layer) {
      layers.push_back(load_lstm_layer(read_weight, layer));
    }
    copy_projection_block(0, layers[0].from_input, WORD_PROJECTION * padded_dim);
    for (LstmLayer& layer : layers) {
      layer.from_input.quantise();
      layer.from_hidden.quantise();
    }
    precompute_frequent_words(vocab_size);
  }
}

// Pads each gate's block of outputs, and scales the weights as `exponentiate_terms` needs.
Network::LstmLayer Network::load_lstm_layer(const WeightReader& read_weight, i64 layer) const {
  const std::string name = "network.layers." + std::to_string(layer);
  const i64 num_units = NUM_LSTM_GATES * dim;
  const In<float> input_weights = read_weight(name + ".input_weight", num_units * dim);
  const In<float> biases = read_weight(name + ".bias", num_units);
  const In<float> hidden_weights = read_weight(name + ".hidden_weight", num_units * dim);
  const i64 num_input_blocks = layer == 0 ? NUM_WORD_BLOCKS : NUM_LSTM_GATES;
  LstmLayer loaded{.from_input = LinearLayer(dim, num_input_blocks * padded_dim),
                   .from_hidden = LinearLayer(dim, NUM_LSTM_GATES * padded_dim)};
  for (i64 unit = 0; unit < num_units; ++unit) {
    const i64 gate = unit / dim;
    const i64 output = gate * padded_dim + unit % dim;
    const float scale = gate == CANDIDATE ? -2 * LOG2_E : -LOG2_E;
    loaded.from_hidden.bias(output) = scale * biases[unit];
    for (i64 input = 0; input < dim; ++input) {
      loaded.from_input.weight(input, output) = scale * input_weights[unit * dim + input];
      loaded.from_hidden.weight(input, output) = scale * hidden_weights[unit * dim + input];
    }
  }
  return loaded;
}

// Ids are in order of frequency, so a few thousand words save this product for most tokens.
void Network::precompute_frequent_words(i64 vocab_size) {
  const i64 num_terms = NUM_WORD_BLOCKS * padded_dim;
  const i64 num_that_fit = MAX_FREQUENT_WORD_BYTES / (num_terms * i64{sizeof(float)});
  num_frequent_words = std::min({vocab_size * 3 / 4, MAX_FREQUENT_WORDS, num_that_fit});
  const Matrix vectors(num_frequent_words, padded_dim);
  for (i64 word = 0; word < num_frequent_words; ++word) {
    input_table.read_row(word, vectors[word]);
  }
  frequent_word_terms = Matrix(num_frequent_words, num_terms);
  layers[0].from_input.apply(frequent_word_terms, vectors, num_frequent_words);
}

Network::Workspace::Workspace(const Network& network, bool use_int8)
    : use_int8(use_int8),
      rows_of_terms(CHUNK_SIZE),
      slot_states(MAX_SLOTS, max(network.state_size(), CACHE_LINE_FLOATS)),
      inputs(CHUNK_SIZE, network.padded_dim),
      input_terms(CHUNK_SIZE, NUM_WORD_BLOCKS * network.padded_dim),
      hidden_terms(CHUNK_SIZE, NUM_LSTM_GATES * network.padded_dim),
      summed_outputs(CHUNK_SIZE, network.padded_dim),
      projected(CHUNK_SIZE, network.padded_dim),
      outputs(CHUNK_SIZE + MAX_SLOTS, network.padded_dim),
      cells(CHUNK_SIZE + MAX_SLOTS, network.padded_dim) {}

// The order in which an LSTM takes the tokens of a `TokenRange`.
//
// Lines are independent, so several advance together. Each *slot* works through one line, a token
// in each time step, and then takes the next line that is waiting. The steps are planned a chunk at
// a time. Within a chunk, the tokens are numbered step by step, and that number is their *row*.
struct Network::Schedule {
  explicit Schedule(const TokenRange& tokens) {
    const u8* starts = tokens.starts_history;
    const i64 num_lines = 1 + std::count(starts + 1, starts + tokens.size, 1);
    num_slots = min(num_lines, MAX_SLOTS);
  }

  // Plans as many further steps as fit in a chunk. Returns false if no tokens were left.
  bool plan_next_chunk(const TokenRange& tokens) {
    // The state with which a slot enters the chunk is kept after the chunk's own rows, in row
    // CHUNK_SIZE + slot. That is its latest row until it has taken a token.
    std::iota(latest_rows.begin(), latest_rows.begin() + num_slots, CHUNK_SIZE);
    num_steps = 0;
    num_rows = 0;
    step_starts[0] = 0;
    while (num_rows + num_slots <= CHUNK_SIZE && num_planned + num_rows < tokens.size) {
      for (i64 slot = 0; slot < num_slots; ++slot) {
        if (next_tokens[slot] == line_ends[slot] && next_line_start < tokens.size) {
          assign_next_line(tokens, slot);
        }
        if (next_tokens[slot] != line_ends[slot]) {
          const i64 row = num_rows++;
          token_of_row[row] = next_tokens[slot]++;
          previous_rows[row] = latest_rows[slot];
          latest_rows[slot] = i32(row);
        }
      }
      ++num_steps;
      step_starts[num_steps] = i32(num_rows);
    }
    num_planned += num_rows;
    return num_rows > 0;
  }

  void assign_next_line(const TokenRange& tokens, i64 slot) {
    const u8* starts = tokens.starts_history;
    next_tokens[slot] = i32(next_line_start);
    next_line_start = std::find(starts + next_line_start + 1, starts + tokens.size, 1) - starts;
    line_ends[slot] = i32(next_line_start);
    slot_of_last_line = slot;
  }

  // The current chunk. The arrays are left uninitialised, since a decoder makes one for each word.
  i64 num_steps = 0;
  i64 num_rows = 0;
  std::array<i32, CHUNK_SIZE + 1> step_starts;  // the num_steps + 1 boundaries of the steps' rows
  std::array<i32, CHUNK_SIZE> token_of_row;     // as an index into the range
  std::array<i32, CHUNK_SIZE> previous_rows;    // where each row finds the state before it
  std::array<i32, MAX_SLOTS> latest_rows;       // of each slot

  // Progress through the range.
  i64 num_slots;
  i64 num_planned = 0;      // tokens in the chunks so far
  i64 next_line_start = 0;  // the first token that no slot has been given
  i64 slot_of_last_line = 0;
  std::array<i32, MAX_SLOTS> next_tokens{};
  std::array<i32, MAX_SLOTS> line_ends{};
};

void Network::compute_hidden(const TokenRange& tokens, Workspace& workspace) const {
  if (tokens.size > workspace.hidden_capacity) {
    workspace.hidden_capacity = round_up(tokens.size, CHUNK_SIZE);
    workspace.hidden = Matrix(workspace.hidden_capacity, padded_dim);
  }
  if (num_layers == 0) {
    for (i64 first = 0; first < tokens.size; first += CHUNK_SIZE) {
      run_log_bilinear(tokens.chunk_at(first), workspace.hidden.from(first), workspace);
    }
    return;
  }
  // Slot 0 takes the first line, and so continues from the recurrent state. Every other line starts
  // a history, which resets whatever state its slot had.
  Schedule schedule(tokens);
  while (schedule.plan_next_chunk(tokens)) {
    with_known_width(padded_dim, [&](auto width) { run_lstm(tokens, schedule, width, workspace); });
  }
  copy(workspace.recurrent_state(), workspace.slot_states[schedule.slot_of_last_line],
       state_size());
}

// Points each row of `input_terms` at the first layer's terms for the word before that row's token.
inline void Network::compute_word_terms(const TokenRange& tokens, const Schedule& schedule,
                                        const float** input_terms, Workspace& workspace) const {
  const i32* previous_words = tokens.words - 1;
  const View frequent_terms = frequent_word_terms;
  const i64 first_rare_word = num_frequent_words;
  const auto is_rare = [&](i64 row) {
    const i32 word = previous_words[schedule.token_of_row[row]];
    input_terms[row] = frequent_terms[min<i64>(word, first_rare_word)];  // replaced if it is rare
    return word >= first_rare_word;
  };
  std::array<i32, CHUNK_SIZE> rare_rows;
  const i64 num_rare = select_indices(schedule.num_rows, is_rare, rare_rows.data());
  if (num_rare == 0) {
    return;
  }
  std::array<i32, CHUNK_SIZE> rare_words;
  for (i64 i = 0; i < num_rare; ++i) {
    rare_words[i] = previous_words[schedule.token_of_row[rare_rows[i]]];
    input_terms[rare_rows[i]] = workspace.input_terms[i];
  }
  const In<i32> rare(rare_words.data(), num_rare);
  input_table.prefetch_rows(rare);
  input_table.read_rows(rare, workspace.inputs);
  layers[0].from_input.apply(workspace.input_terms, workspace.inputs, num_rare, workspace.use_int8);
}

// Computes the hidden vectors of the schedule's current chunk, one layer at a time.
template <class Width> void Network::run_lstm(const TokenRange& tokens, const Schedule& schedule,
                                              Width width, Workspace& workspace) const {
  const i64 num_rows = schedule.num_rows;
  vector<const float*>& input_terms = workspace.rows_of_terms;
  compute_word_terms(tokens, schedule, input_terms.data(), workspace);
  run_lstm_layer(0, tokens, schedule, input_terms.data(), width, workspace);
  for (i64 row = 0; row < num_rows; ++row) {
    copy(workspace.projected[row], input_terms[row] + WORD_PROJECTION * width, width);
  }

  // Each later layer reads the sum of the outputs of all the layers below it.
  View top_output = workspace.outputs;
  if (num_layers > 1) {
    top_output = workspace.summed_outputs;
    copy(top_output.data, workspace.outputs.data, num_rows * padded_dim);
    for (i64 row = 0; row < num_rows; ++row) {
      input_terms[row] = workspace.input_terms[row];
    }
    for (i64 layer = 1; layer < num_layers; ++layer) {
      layers[layer].from_input.apply(workspace.input_terms, top_output, num_rows,
                                     workspace.use_int8);
      run_lstm_layer(layer, tokens, schedule, input_terms.data(), width, workspace);
      add(top_output.data, workspace.outputs.data, num_rows * padded_dim);
    }
  }

  projections[0].accumulate(workspace.projected, top_output, num_rows, workspace.use_int8);
  for (i64 row = 0; row < num_rows; ++row) {
    copy(workspace.hidden[schedule.token_of_row[row]], workspace.projected[row], width);
  }
}

// Runs one layer through the chunk's steps, given each row's `input_terms`. It fills the
// workspace's `outputs` and `cells`, and advances that layer's part of each slot's state.
template <class Width> void Network::run_lstm_layer(i64 layer, const TokenRange& tokens,
                                                    const Schedule& schedule,
                                                    const float* const* input_terms, Width width,
                                                    Workspace& workspace) const {
  // These are local copies, which the compiler can keep in registers.
  const View outputs = workspace.outputs;
  const View cells = workspace.cells;
  const View hidden_terms = workspace.hidden_terms;
  const View slot_outputs = workspace.slot_states.from(0, 2 * layer * width);
  const View slot_cells = slot_outputs.from(0, width);

  for (i64 slot = 0; slot < schedule.num_slots; ++slot) {
    copy(outputs[CHUNK_SIZE + slot], slot_outputs[slot], width);
    copy(cells[CHUNK_SIZE + slot], slot_cells[slot], width);
  }
  for (i64 step = 0; step < schedule.num_steps; ++step) {
    const i64 first_row = schedule.step_starts[step];
    const i64 num_lines = schedule.step_starts[step + 1] - first_row;
    for (i64 line = 0; line < num_lines; ++line) {
      const i64 row = first_row + line;
      copy(workspace.inputs[line], outputs[schedule.previous_rows[row]], width);
      prefetch_row(input_terms[row], NUM_WORD_BLOCKS * width);
    }
    layers[layer].from_hidden.apply(hidden_terms, workspace.inputs, num_lines, workspace.use_int8);
    for (i64 line = 0; line < num_lines; ++line) {
      exponentiate_terms(input_terms[first_row + line], hidden_terms[line], width);
    }
    for (i64 line = 0; line < num_lines; ++line) {
      const i64 row = first_row + line;
      const float* previous_cells = cells[schedule.previous_rows[row]];
      compute_cells(hidden_terms[line], previous_cells, cells[row], width);
    }
    for (i64 line = 0; line < num_lines; ++line) {
      const i64 row = first_row + line;
      compute_outputs(hidden_terms[line], cells[row], outputs[row], width);
      if (tokens.starts_history[schedule.token_of_row[row]] != 0) {
        fill(outputs[row], width);
        fill(cells[row], width);
      }
    }
  }
  for (i64 slot = 0; slot < schedule.num_slots; ++slot) {
    copy(slot_outputs[slot], outputs[schedule.latest_rows[slot]], width);
    copy(slot_cells[slot], cells[schedule.latest_rows[slot]], width);
  }
}

// Sums a projection of the word at each distance. A token sees the word just before the start of
// its history, which is a line end, and zeros in place of any earlier words.
void Network::run_log_bilinear(const TokenRange& chunk, View hidden, Workspace& workspace) const {
  std::array<bool, CHUNK_SIZE> is_past_start{};
  for (i64 distance = 1; distance <= span; ++distance) {
    for (i64 token = 0; token < chunk.size; ++token) {
      if (is_past_start[token]) {
        fill(workspace.inputs[token], padded_dim);
      } else {
        input_table.read_row(chunk.words[token - distance], workspace.inputs[token]);
      }
      is_past_start[token] |= chunk.starts_history[token - distance + 1] != 0;
    }
    const LinearLayer& projection = projections[distance - 1];
    if (distance == 1) {
      projection.apply(hidden, workspace.inputs, chunk.size, workspace.use_int8);
    } else {
      projection.accumulate(hidden, workspace.inputs, chunk.size, workspace.use_int8);
    }
  }
}

}  // namespace NCE_ISA
