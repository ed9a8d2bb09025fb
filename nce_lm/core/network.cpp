#include "network.h"

#include <array>
#include <numeric>

namespace NCE_ISA {

Table::Table(const vector<Tier>& tiers, i64 size, i64 dim) : tiers(tiers), dim(dim) {
  for (const Tier& tier : tiers) {
    require(tier.bits == 32 || tier.bits == 8 || tier.bits == 4 || tier.bits == 2 || !tier.bits);
    require(tier.rows >= 0 && tier.rows <= size && len(tier.codes) == tier.rows * row_bytes(tier));
    require(tier.bits == 32 ||
            (len(tier.mean) == dim && (!tier.bits || len(tier.scales) == tier.rows)));
    size -= tier.rows;
  }
  require(size == 0);
}

// The word becomes its row there.
const Table::Tier& Table::tier_of(i64& word) const {
  const Tier* tier = tiers.data();
  for (; word >= tier->rows; ++tier) word -= tier->rows;
  return *tier;
}

void Table::prefetch_word(i64 word) const {
  const Tier& tier = tier_of(word);
  const i64 size = row_bytes(tier);
  for (i64 at = 0; at < size; at += 64) prefetch(&tier.codes[word * size + at]);
  if (word < len(tier.scales)) prefetch(&tier.scales[word]);
}

void Table::write(i64 word, float* __restrict to) const {
  const Tier& tier = tier_of(word);
  const i64 size = row_bytes(tier), bits = tier.bits, count = dim;
  const u8* codes = tier.codes.data() + word * size;
  if (bits == 32 || !bits) {
    const u8* from = bits ? codes : reinterpret_cast<const u8*>(tier.mean.data());
    i64 at = 0;
    for (; at + LINE <= count; at += LINE) std::memcpy(to + at, from + 4 * at, 4 * LINE);
    for (; at < count; ++at) std::memcpy(to + at, from + 4 * at, 4);
    return;
  }
  const i32 top = (1 << bits) - 1;
  const float scale = tier.scales[word], middle = float(top) / 2, *mean = tier.mean.data();
  for (i64 first = 0, shift = 0; first < count; first += size, shift += bits) {
    i64 at = 0;
    for (; at + LANES <= min(size, count - first); at += LANES) {
      Ints some{};
      for (i64 lane = 0; lane < LANES; ++lane) some[lane] = codes[at + lane];
      const Floats numbers = __builtin_convertvector(some >> i32(shift) & top, Floats);
      store(to + first + at, load(mean + first + at) + scale * (numbers - middle));
    }
    for (; at < min(size, count - first); ++at) {
      to[first + at] =
          mean[first + at] + scale * (float(i32{codes[at]} >> i32(shift) & top) - middle);
    }
  }
}

Network::Network(const Weight& weight, Table table, i64 size, i64 dim, i64 layers, i64 span)
    : dim(dim), width(padded(dim)), layers(layers), span(span), table(std::move(table)) {
  require(dim > 0 && dim < 1 << 20 && min(layers, span) == 0 && max(layers, span) > 0 &&
          span < 1 << 20);
  const i64 inputs = layers ? 2 : span;
  const In<float> projection = weight("network.projection.weight", dim * inputs * dim);
  const In<float> projection_bias = weight("network.projection.bias", dim);
  const auto project = [&](Weights& to, i64 input, i64 offset) {
    for (i64 unit = 0; unit < dim; ++unit) {
      to.bias(offset + unit) = projection_bias[unit];
      for (i64 k = 0; k < dim; ++k)
        to.at(k, offset + unit) = projection[(unit * inputs + input) * dim + k];
    }
  };
  for (i64 input = layers ? 1 : 0; input < inputs; ++input)
    project(projections.emplace_back(dim, width), input, 0);
  for (i64 layer = 0; layer < layers; ++layer) {
    const std::string name = "network.layers." + std::to_string(layer);
    const In<float> input = weight(name + ".input_weight", 4 * dim * dim),
                    bias = weight(name + ".bias", 4 * dim);
    const In<float> hidden = weight(name + ".hidden_weight", 4 * dim * dim);
    input_weights.emplace_back(dim, (layer ? 4 : 5) * width),
        hidden_weights.emplace_back(dim, 4 * width);
    for (i64 row = 0; row < 4 * dim; ++row) {
      const i64 column = row / dim * width + row % dim;
      const float scale = row / dim == 2 ? -2 : -1;  // a tanh or a sigmoid follows
      hidden_weights[layer].bias(column) = scale * bias[row];
      for (i64 k = 0; k < dim; ++k) {
        input_weights[layer].at(k, column) = scale * input[row * dim + k];
        hidden_weights[layer].at(k, column) = scale * hidden[row * dim + k];
      }
    }
  }
  if (!layers) return;
  project(input_weights[0], 0, 4 * width);
  common = std::min({size * 3 / 4, i64{4096}, (8 << 20) / (20 * width)});
  prepared = Matrix(common, 5 * width);
  const Matrix vectors(common, width);
  for (i64 word = 0; word < common; ++word) this->table.write(word, vectors[word]);
  input_weights[0].apply(prepared, vectors, common);
}

Network::Room::Room(const Network& network)
    : vectors(CHUNK, network.width),
      products(CHUNK, 5 * network.width),
      sums(CHUNK, 4 * network.width),
      outputs(CHUNK + 1, network.width),
      cells(CHUNK + 1, network.width),
      stack(CHUNK, network.width),
      hidden(CHUNK, network.width),
      state(2 * network.layers * network.width) {}

void Network::read(const Chunk& chunk, Room& room) const {
  layers ? read_lstm(chunk, room) : read_log_bilinear(chunk, room);
}

// The tokens by how far into its history each is, within the chunk, so that all the lines can take
// a step together. Step 0 has the tokens that start a history.
struct Network::Steps {
  explicit Steps(const Chunk& chunk) {
    std::array<i32, CHUNK> depths;
    for (i64 token = 0, depth = 0; token < chunk.count; ++token) {
      depths[token] = i32(depth = chunk.starts[token] ? 0 : depth + 1);
      count = max(count, depth + 1);
    }
    std::fill_n(starts.begin(), count + 2, 0);
    for (i64 token = 0; token < chunk.count; ++token) ++starts[depths[token] + 2];
    std::partial_sum(starts.begin(), starts.begin() + count + 2, starts.begin());
    for (i64 token = 0; token < chunk.count; ++token)
      tokens[starts[depths[token] + 1]++] = i32(token);
  }
  In<i32> operator[](i64 step) const {
    return {tokens.data() + starts[step], tokens.data() + starts[step + 1]};
  }

  i64 count = 0;
  std::array<i32, CHUNK> tokens;
  std::array<i32, CHUNK + 3> starts;
};

void Network::read_lstm(const Chunk& chunk, Room& room) const {
  const Steps steps(chunk);
  const i64 count = chunk.count;
  std::array<const float*, CHUNK> inputs;  // each token's products with the input weights
  std::array<i32, CHUNK + 1> rare;
  i64 rares = 0;
  for (i64 token = 0; token < count; ++token) {
    const i32 word = rare[rares] = chunk.words[token - 1];
    inputs[token] = word < common ? prepared[word] : room.products[rares];
    rares += word >= common;
  }
  for (i64 row = 0; row < rares; ++row) table.prefetch_word(rare[row]);
  for (i64 row = 0; row < rares; ++row) table.write(rare[row], room.vectors[row]);
  if (rares) input_weights[0].apply(room.products, room.vectors, rares);
  recur(0, steps, inputs.data(), count, room);
  for (i64 token = 0; token < count; ++token) {
    copy(room.hidden[token], inputs[token] + 4 * width, width);
    inputs[token] = room.products[token];
  }
  for (i64 layer = 1; layer < layers; ++layer) {  // each reads the sum of the outputs below
    layer == 1 ? copy(room.stack[0], room.outputs[1], count * width) : void();
    input_weights[layer].apply(room.products, room.stack, count);
    recur(layer, steps, inputs.data(), count, room);
    add(room.stack[0], room.outputs[1], count * width);
  }
  projections[0].add_to(room.hidden, room.hidden,
                        layers > 1 ? View(room.stack) : room.outputs.from(1), count);
}

// Row t + 1 of the outputs and of the cells is that after token t.
void Network::recur(i64 layer, const Steps& steps, const float* const* inputs, i64 count,
                    Room& room) const {
  const i64 width = this->width;
  const View outputs = room.outputs, cells = room.cells, sums = room.sums;
  float* state = &room.state[2 * layer * width];
  copy(outputs[0], state, width), copy(cells[0], state + width, width);
  for (const i32 token : steps[0]) fill(outputs[token + 1], width), fill(cells[token + 1], width);
  for (i64 step = 1; step < steps.count; ++step) {
    const In<i32> tokens = steps[step];
    for (i64 line = 0; line < len(tokens); ++line) {
      copy(room.vectors[line], outputs[tokens[line]], width);
      prefetch_row(inputs[tokens[line]], 5 * width);
    }
    hidden_weights[layer].apply(sums, room.vectors, len(tokens));
    for (i64 line = 0; line < len(tokens); ++line) {
      for (i64 at = 0, token = tokens[line]; at < width; at += LANES) {
        // By the weights' scales, these are e^-x for a sigmoid and e^-2x for the tanh.
        const auto gate = [&](i64 n) {
          return exp(load(sums[line] + n * width + at) + load(inputs[token] + n * width + at));
        };
        const Floats input = gate(0), forget = gate(1), candidate = gate(2), output = gate(3);
        store(cells[token + 1] + at, load(cells[token] + at) / (1 + forget) +
                                         (1 - candidate) / ((1 + input) * (1 + candidate)));
        store(sums[line] + at, output);
      }
    }
    // In a loop of its own, since one long chain of steps would leave the processor idle.
    for (i64 line = 0; line < len(tokens); ++line) {
      for (i64 at = 0, row = tokens[line] + 1; at < width; at += LANES) {
        const Floats cell = exp(-2 * load(cells[row] + at));
        store(outputs[row] + at, (1 - cell) / ((1 + load(sums[line] + at)) * (1 + cell)));
      }
    }
  }
  copy(state, outputs[count], width), copy(state + width, cells[count], width);
}

void Network::read_log_bilinear(const Chunk& chunk, Room& room) const {
  std::array<bool, CHUNK> is_beyond{};  // its history's start
  for (i64 back = 0; back < span; ++back) {
    for (i64 token = 0; token < chunk.count; ++token) {
      float* to = room.vectors[token];
      is_beyond[token] ? fill(to, width) : table.write(chunk.words[token - back - 1], to);
      is_beyond[token] |= chunk.starts[token - back] != 0;
    }
    back ? projections[back].add_to(room.hidden, room.hidden, room.vectors, chunk.count)
         : projections[0].apply(room.hidden, room.vectors, chunk.count);
  }
}

}  // namespace NCE_ISA
