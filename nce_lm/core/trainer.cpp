#include "trainer.h"

#include <bit>
#include <numeric>

#include "scorer.h"

namespace NCE_ISA {
namespace {

constexpr i64 ROWS = 96;  // tokens that go through the output layer and the gate together
constexpr i64 AHEAD = 8;  // rows that are asked of the memory before they are needed
constexpr std::array<uint32_t, 3> HASH_FACTORS{0x45D9F3B, 0x2C1B3C6D, 0x297A2D39};

// For each of the whole numbers from that one on, a hash of it between 0 and 1.
Floats uniforms(i64 first) {
  Bits bits{};
  for (i64 lane = 0; lane < LANES; ++lane) bits[lane] = lane;
  bits += uint32_t(first);
  for (const uint32_t factor : HASH_FACTORS) bits = (bits ^ bits >> 16) * factor;
  return __builtin_convertvector(std::bit_cast<Ints>(bits >> 8), Floats) * 0x1p-24F;
}

// Numbers keys in the order that they come. A key is twice a word, plus 1 for the output table.
struct Numbering {
  explicit Numbering(i64 most) : slots(std::bit_ceil(u64(2 * most))) {}
  void clear() { keys.clear(), std::ranges::fill(slots, 0); }
  i32 append(i64 key) { return keys.push_back(key), i32(len(keys) - 1); }
  i32 number_of(i64 key) {
    for (u64 at = u64(key) * HASH_FACTORS[1] >> 12;; ++at) {
      i32& slot = slots[at & (slots.size() - 1)];
      if (!slot) slot = append(key) + 1;
      if (keys[slot - 1] == key) return slot - 1;
    }
  }
  vector<i64> keys;
  vector<i32> slots;
};

}  // namespace

// Its tokens are numbered step by step. Each vector that it looks up is an *entry*: first the
// inputs, then the noise, then the other targets. A name with d_ is that thing's gradient.
class alignas(64) Trainer::Share {
 public:
  Share(Trainer& trainer, i64 index)
      : trainer(trainer),
        settings(trainer.settings),
        batch(trainer.batch),
        index(index),
        dim(settings.dim),
        first_sequence(settings.sequences * index / settings.shares),
        sequences(settings.sequences * (index + 1) / settings.shares - first_sequence),
        tokens(settings.window * sequences),
        most_entries(2 * (tokens + settings.window) + settings.samples + LINE) {
    for (const Parameter& each : trainer.parameters)
      gradients.push_back(Matrix::skewed(padded(each.rows, 4), each.columns));
    for (i64 token = 0; token < tokens; ++token) {
      places.push_back(token / sequences * settings.sequences + first_sequence + token % sequences);
    }
  }

  double learn() {
    loss = 0;
    for (Matrix& gradient : gradients) gradient.clear();
    if (trainer.counts.trie)
      evidence.gather(trainer.counts, &batch.places[first_sequence], settings.sequences);
    list_entries(), look_up(), forward_inputs(), forward_lstm();
    for (i64 first = 0; first < tokens; first += ROWS) predict(first, min(tokens - first, ROWS));
    backward_lstm(), backward_inputs();
    return loss;
  }

  void update() {
    for (i64 role = 0; role < len(gradients); ++role) {
      Parameter& parameter = trainer.parameters[role];
      const i64 rows = role == GAMMA && !settings.learns_gamma ? 0 : parameter.rows;
      const i64 blocks = padded(rows) / LINE;  // so that no two threads write to one cache line
      for (i64 block = blocks * index / settings.shares;
           block < blocks * (index + 1) / settings.shares; ++block) {
        const i64 first = block * LINE, count = min(rows - first, LINE);
        for (i64 row = first; row < first + count; ++row) {
          for (const auto& share : trainer.shares)
            if (share.get() != this)
              add(gradients[role][row], share->gradients[role][row], parameter.columns);
          parameter.adam(row, gradients[role][row], trainer.rates);
        }
        parameter.publish(gradients[role].from(first), first, count);
      }
    }
    summed.clear(), sums.clear();
    for (const auto& share : trainer.shares) {
      for (i64 entry = 0; entry < len(share->entries.keys); ++entry) {
        const i64 key = share->entries.keys[entry] & (len(trainer.tables) == 1 ? ~1 : ~0);
        const uint32_t hash = uint32_t(key) * HASH_FACTORS[2];
        if ((hash * settings.shares >> 32) != index) continue;
        const i64 number = summed.number_of(key);  // a word's first gradient takes in the others
        number == len(sums) ? sums.push_back(share->d_vectors[entry])
                            : add(sums[number], share->d_vectors[entry], dim);
      }
    }
    for (i64 number = 0; number < len(sums); ++number) {
      const i64 key = summed.keys[number], coming = summed.keys[min(number + AHEAD, len(sums) - 1)];
      prefetch_row(vector_of(coming), dim), prefetch(&table_of(coming).states[coming / 2 * 3]);
      table_of(key).rms_prop(key / 2, sums[number], dim, trainer.rates);
    }
  }

 private:
  const Embedding& table_of(i64 key) const {
    return key % 2 ? trainer.tables.back() : trainer.tables[0];
  }
  float* vector_of(i64 key) const { return &table_of(key).vectors[key / 2 * dim]; }
  View bias(Role role) const { return trainer.parameters[role].factor.plain.repeated(); }

  // y = start + x · weightᵀ, over so many of the weight's columns from that `offset`.
  void forward(Role role, View y, View start, View x, i64 count, i64 columns,
               i64 offset = 0) const {
    const Parameter& weight = trainer.parameters[role];
    weight.factor.transposed_times(y, start, x, count, weight.rows, columns, offset);
  }
  void backward(Role role, View d_x, View start, View d_y, i64 count, i64 columns,
                i64 offset = 0) const {
    const Parameter& weight = trainer.parameters[role];
    weight.factor.times(d_x, start, d_y, count, weight.rows, columns, offset);
  }
  void add_gradient(Role role, View x, View d_y, i64 count, i64 columns, i64 offset = 0) {
    const View to = gradients[role].from(0, offset);
    multiply(to, to, d_y.transposed(), x, trainer.parameters[role].rows, count, columns);
  }
  void add_bias_gradient(Role role, View d_y, i64 count) {
    for (i64 row = 0; row < count; ++row)
      add(gradients[role][0], d_y[row], trainer.parameters[role].columns);
  }

  // A mask is a hash of its place in the batch, and so is never stored.
  void drop(View to, View x, i64 first, i64 count, i64 layer) const {
    const float rate = layer ? settings.dropout : settings.input_dropout, scale = 1 / (1 - rate);
    for (i64 row = 0; row < count; ++row) {
      const i64 seed = batch.seed + (2 * places[first + row] + layer) * dim;
      for (i64 at = 0; at < dim; at += LANES)
        store(to[row] + at, if_positive(uniforms(seed + at) - rate, load(x[row] + at) * scale));
    }
  }

  // A word that recurs is one entry, and goes through the input weights once. That saves a fifth of
  // the work, unless dropout gives each token a vector of its own.
  void list_entries() {
    entries.clear(), std::ranges::fill(draws, 0);
    for (i64 token = 0; token < tokens; ++token) {
      const i64 key = 2 * i64{batch.inputs[places[token]]};
      inputs[token] = settings.input_dropout > 0 ? entries.append(key) : entries.number_of(key);
    }
    input_entries = len(entries.keys);
    for (const i64 word : batch.noise) {
      draws[entries.number_of(2 * word + 1) - input_entries] +=
          float(settings.noise_ratio / double(settings.samples));
    }
    noise_entries = len(entries.keys) - input_entries;
    for (i64 token = 0; token < tokens; ++token)
      targets[token] = entries.number_of(2 * i64{batch.targets[places[token]]} + 1);
  }

  void look_up() {
    const vector<i64>& keys = entries.keys;
    const float gamma = trainer.parameters[GAMMA].weight[0],
                log_ratio = float(std::log(settings.noise_ratio));
    for (i64 entry = 0; entry < len(keys); ++entry) {
      prefetch_row(vector_of(keys[min(entry + AHEAD, len(keys) - 1)]), dim);
      copy(vectors[entry], vector_of(keys[entry]), dim);
    }
    for (i64 entry = input_entries; entry < len(keys); ++entry) {
      offsets[entry] = trainer.log_unigram[keys[entry] / 2] - gamma;
      shifts[entry] = offsets[entry] - trainer.log_q[keys[entry] / 2] - log_ratio;
      fill(d_vectors[entry], dim);
    }
    noise_vectors.set(vectors.from(input_entries), 0, noise_entries);
  }

  // An input's products have the four gates' parts, and then its own part of the hidden vector.
  void forward_inputs() {
    if (settings.input_dropout > 0) drop(vectors, vectors, 0, input_entries, 0);
    forward(INPUT_WEIGHT, products, bias(BIAS), vectors, input_entries, dim);
    forward(PROJECTION, products.from(0, 4 * dim), bias(PROJECTION_BIAS), vectors, input_entries,
            dim);
    fill(d_products[0], input_entries * d_products.stride);
  }

  void backward_inputs() {
    const View d_projected = d_products.from(0, 4 * dim);
    backward(INPUT_WEIGHT, d_vectors, {}, d_products, input_entries, dim);
    backward(PROJECTION, d_vectors, d_vectors, d_projected, input_entries, dim);
    add_gradient(INPUT_WEIGHT, vectors, d_products, input_entries, dim);
    add_gradient(PROJECTION, vectors, d_projected, input_entries, dim);
    add_bias_gradient(BIAS, d_products, input_entries),
        add_bias_gradient(PROJECTION_BIAS, d_projected, input_entries);
    if (settings.input_dropout > 0) drop(d_vectors, d_vectors, 0, input_entries, 0);
  }

  // A token's row of the outputs and of the cells has the state before it.
  void forward_lstm() {
    const i64 dim = this->dim;
    const View last_outputs{&trainer.last_outputs[first_sequence * dim], dim},
        last_cells{&trainer.last_cells[first_sequence * dim], dim};
    for (i64 row = 0; row < sequences; ++row)
      copy(outputs[row], last_outputs[row], dim), copy(cells[row], last_cells[row], dim);
    for (i64 first = 0; first < tokens; first += sequences) {
      forward(HIDDEN_WEIGHT, gates.from(first), {}, outputs.from(first), sequences, dim);
      for (i64 token = first; token < first + sequences; ++token) {
        float *gate = gates[token], *output = outputs[token + sequences],
              *cell = cells[token + sequences];
        const float *input = products[inputs[token]], *before = cells[token];
        if (batch.starts[places[token]]) {
          fill(gate, 4 * dim), fill(output, dim),
              fill(cell, dim);  // shut gates pass no gradient either
          continue;
        }
        for (i64 at = 0; at < 2 * dim; at += LANES)
          store(gate + at, sigmoid(load(gate + at) + load(input + at)));
        for (i64 at = 2 * dim; at < 3 * dim; at += LANES) {
          store(gate + at, tanh(load(gate + at) + load(input + at)));
          store(gate + dim + at, sigmoid(load(gate + dim + at) + load(input + dim + at)));
        }
        for (i64 at = 0; at < dim; at += LANES) {
          store(cell + at, load(gate + dim + at) * load(before + at) +
                               load(gate + at) * load(gate + 2 * dim + at));
          store(output + at, load(gate + 3 * dim + at) * tanh(load(cell + at)));
        }
      }
    }
    for (i64 row = 0; row < sequences; ++row) {
      copy(last_outputs[row], outputs[tokens + row], dim),
          copy(last_cells[row], cells[tokens + row], dim);
    }
  }

  // The gates turn into their gradients.
  void backward_lstm() {
    const i64 dim = this->dim;
    d_cells.clear();
    for (i64 first = tokens - sequences; first >= 0; first -= sequences) {
      for (i64 token = first; token < first + sequences; ++token) {
        const float *before = cells[token], *after = cells[token + sequences],
                    *d_own = d_outputs[token];
        float *row = gates[token], *d_carried = d_cells[token - first];
        for (i64 at = 0; at < dim; at += LANES) {
          float* gate = row + at;
          const Floats input = load(gate), forget = load(gate + dim),
                       candidate = load(gate + 2 * dim), output = load(gate + 3 * dim);
          const Floats cell = tanh(load(after + at)), d_output = load(d_own + at) * output;
          const Floats d_cell = load(d_carried + at) + d_output * (1 - cell * cell);
          store(gate, d_cell * candidate * input * (1 - input));
          store(gate + dim, d_cell * load(before + at) * forget * (1 - forget));
          store(gate + 2 * dim, d_cell * input * (1 - candidate * candidate));
          store(gate + 3 * dim, d_output * cell * (1 - output));
          store(d_carried + at, d_cell * forget);
        }
        add(d_products[inputs[token]], row, 4 * dim);
      }
      if (!first) continue;
      const View earlier = d_outputs.from(first - sequences);
      backward(HIDDEN_WEIGHT, earlier, earlier, gates.from(first), sequences, dim);
    }
    add_gradient(HIDDEN_WEIGHT, outputs, gates, tokens, dim);
  }

  // From so many tokens' outputs to their losses, and back.
  void predict(i64 first, i64 count) {
    const View d_output = d_outputs.from(first), d_noise = d_vectors.from(input_entries);
    View output = outputs.from(first + sequences);
    if (settings.dropout > 0) drop(dropped, std::exchange(output, View(dropped)), first, count, 1);
    for (i64 row = 0; row < count; ++row)
      copy(hidden[row], products[inputs[first + row]] + 4 * dim, dim);
    forward(PROJECTION, hidden, hidden, output, count, dim, dim);
    noise_vectors.transposed_times(scores, {}, hidden, count, noise_entries, dim);
    if (trainer.counts.trie) forward_gate(first, count);
    for (i64 row = 0; row < count; ++row) differentiate(first + row, row);
    if (trainer.counts.trie) backward_gate(first, count);
    noise_vectors.times(d_hidden, d_hidden, scores, count, noise_entries, dim);
    multiply(d_noise, d_noise, scores.transposed(), hidden, noise_entries, count, dim);
    backward(PROJECTION, d_output, {}, d_hidden, count, dim, dim);
    add_gradient(PROJECTION, output, d_hidden, count, dim, dim);
    for (i64 row = 0; row < count; ++row)
      add(d_products[inputs[first + row]] + 4 * dim, d_hidden[row], dim);
    if (settings.dropout > 0) drop(d_output, d_output, first, count, 1);
  }

  // Turns a token's scores and logits into their gradients, and starts that of its hidden vector.
  void differentiate(i64 token, i64 row) {
    const i64 entry = targets[token];
    const auto all = double(settings.window * settings.sequences);
    const float product = dot(hidden[row], vectors[entry], dim);
    const Noise noise{draws.data(), &shifts[input_entries], noise_entries};
    const Contrast own =
        contrast(settings.objective, settings.log_z_penalty, noise, scores[row],
                 product + offsets[entry], product + shifts[entry], entry - input_entries);
    const double weight =
        (trainer.counts.trie ? differentiate_gate(token, row, float(own.chance)) : 1) / all;
    const auto of_target = float(weight * own.of_target), of_noise = float(weight * own.of_noise);
    Floats total{};
    for (float *at = scores[row], *end = at + noise_entries; at < end; at += LANES)
      store(at, load(at) * of_noise), total += load(at);
    gradients[GAMMA][0][0] -= sum(total) + of_target;
    add(d_vectors[entry], hidden[row], dim, of_target);
    fill(d_hidden[row], dim), add(d_hidden[row], vectors[entry], dim, of_target);
    loss += own.loss / all;
    if (const double penalty = settings.activation_penalty / double(dim) / all; penalty > 0) {
      loss += penalty * dot(hidden[row], hidden[row], dim);
      add(d_hidden[row], hidden[row], dim, float(2 * penalty));
    }
  }

  // Given the target's chance under the softmax. Returns the weight of the softmax's loss.
  double differentiate_gate(i64 token, i64 row, float chance) {
    float* logit = logits[row];
    const float first = logit[0], scale = 1 / float(settings.window * settings.sequences);
    Floats all{}, counted{};
    for (i64 at = 0; at < LINE; at += LANES) {
      const Floats odds = exp(load(logit + at) - first) * load(evidence.presences[token] + at);
      store(logit + at, odds), all += odds, counted += odds * load(evidence.chances[token] + at);
    }
    const float total = sum(all), mixture = sum(counted) + chance;
    for (i64 at = 0; at < LINE; at += LANES)
      store(logit + at,
            load(logit + at) * (1 / total - load(evidence.chances[token] + at) / mixture) * scale);
    logit[0] = (1 / total - chance / mixture) * scale;
    return settings.least_reliance + (1 - settings.least_reliance) * chance / mixture;
  }

  void forward_gate(i64 first, i64 count) {
    forward(OF_COUNTS, inner, bias(INNER_BIAS), evidence.features.from(first), count,
            trainer.parameters[OF_COUNTS].columns);
    forward(OF_HIDDEN, inner, inner, hidden, count, dim);
    for (float* at = inner[0]; at < inner[count]; at += LANES) store(at, at_least(load(at), 0));
    forward(GATE_OUTPUT, logits, bias(GATE_BIAS), inner, count, GATE_WIDTH);
  }

  void backward_gate(i64 first, i64 count) {
    add_gradient(GATE_OUTPUT, inner, logits, count, GATE_WIDTH),
        add_bias_gradient(GATE_BIAS, logits, count);
    backward(GATE_OUTPUT, d_inner, {}, logits, count, GATE_WIDTH);
    for (i64 at = 0; at < count * GATE_WIDTH; at += LANES)
      store(d_inner[0] + at, if_positive(load(inner[0] + at), load(d_inner[0] + at)));
    add_gradient(OF_COUNTS, evidence.features.from(first), d_inner, count,
                 trainer.parameters[OF_COUNTS].columns);
    add_bias_gradient(INNER_BIAS, d_inner, count),
        add_gradient(OF_HIDDEN, hidden, d_inner, count, dim);
    backward(OF_HIDDEN, d_hidden, d_hidden, d_inner, count, dim);
  }

  Trainer& trainer;
  const TrainerSettings& settings;
  const Batch& batch;
  decltype(&matmul) multiply = settings.in_bf16 ? matmul_in_bf16 : matmul;
  const i64 index, dim, first_sequence, sequences, tokens, most_entries;
  i64 input_entries = 0, noise_entries = 0;
  double loss = 0;
  vector<i64> places;  // of its tokens in the batch
  vector<i32> inputs = vector<i32>(tokens), targets = inputs;
  Numbering entries{most_entries}, summed{most_entries * settings.shares};
  vector<float*> sums;
  vector<float> draws = vector<float>(most_entries), offsets = draws, shifts = draws;
  vector<Matrix> gradients;
  Matrix vectors = Matrix::skewed(most_entries, dim), d_vectors = Matrix::skewed(most_entries, dim);
  Matrix products = Matrix::skewed(tokens, 5 * dim), d_products = Matrix::skewed(tokens, 5 * dim);
  Matrix gates = Matrix::skewed(tokens, 4 * dim), d_outputs = Matrix::skewed(tokens, dim);
  Matrix outputs = Matrix::skewed(tokens + sequences, dim),
         cells = Matrix::skewed(tokens + sequences, dim);
  Matrix d_cells{sequences, dim}, dropped = Matrix::skewed(ROWS, dim);
  Matrix hidden = Matrix::skewed(ROWS, dim), d_hidden = Matrix::skewed(ROWS, dim);
  Factor noise_vectors{settings.samples, dim, settings.in_bf16};
  Matrix scores = Matrix::skewed(ROWS, settings.samples);
  Evidence evidence{settings.window, sequences};
  Matrix inner{ROWS, GATE_WIDTH}, d_inner{ROWS, GATE_WIDTH}, logits{ROWS, LINE};
};

Trainer::Trainer(const TrainerSettings& settings, vector<Parameter> given, vector<Embedding> tables,
                 In<float> log_unigram, In<float> log_q, Out<float> outputs, Out<float> cells,
                 const Counted& counts)
    : settings(settings),
      parameters(std::move(given)),
      tables(std::move(tables)),
      log_unigram(log_unigram),
      log_q(log_q),
      last_outputs(outputs),
      last_cells(cells),
      counts(counts) {
  const i64 dim = settings.dim, size = len(log_unigram),
            order = counts.trie ? counts.trie->order() : 0;
  require(!settings.in_bf16 || has_fast_bf16());
  require(dim > 0 && dim % LINE == 0 && min(settings.window, settings.samples) > 0);
  require(settings.shares > 0 && settings.shares <= settings.sequences && len(log_q) == size);
  require(len(outputs) == settings.sequences * dim && len(cells) == len(outputs) &&
          !this->tables.empty());
  require(len(parameters) == (order ? GATE_BIAS : PROJECTION_BIAS) + 1);
  for (const Embedding& table : this->tables)
    require(len(table.vectors) == size * dim && len(table.states) == 3 * size);
  const vector<std::pair<i64, i64>> shapes{{1, 1},
                                           {4 * dim, dim},
                                           {4 * dim, dim},
                                           {1, 4 * dim},
                                           {dim, 2 * dim},
                                           {1, dim},
                                           {GATE_WIDTH, 3 * (order - 1)},
                                           {1, GATE_WIDTH},
                                           {GATE_WIDTH, dim},
                                           {2 * order - 1, GATE_WIDTH},
                                           {1, 2 * order - 1}};
  for (i64 role = 0; role < len(parameters); ++role)
    parameters[role].lay_out(shapes[role].first, shapes[role].second, settings.in_bf16);
  for (i64 index = 0; index < settings.shares; ++index)
    shares.push_back(std::make_unique<Share>(*this, index));
  team = std::make_unique<Team>(settings.shares);
}

Trainer::~Trainer() {
  if (team->process != getpid()) std::ignore = team.release();  // a fork has no threads to wait for
}

double Trainer::step(const Batch& next, i64 steps, double rate, float row_rate, float decay_due) {
  for (const i64 size : {len(next.inputs), len(next.targets), len(next.starts), len(next.places)}) {
    require(size == settings.window * settings.sequences && len(next.noise) == settings.samples);
  }
  require_within(next.inputs, 0, len(log_q)), require_within(next.targets, 0, len(log_q));
  require_within(next.noise, 0, len(log_q));
  batch = next, rates = {steps, rate, settings.weight_decay, row_rate, decay_due};
  vector<double> losses(shares.size());
  team->run([&](i64 share) { losses[share] = shares[share]->learn(); });
  team->run([&](i64 share) { shares[share]->update(); });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace NCE_ISA
