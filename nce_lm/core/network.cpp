#include "network.h"

#include <array>
#include <numeric>

namespace NCE_ISA {

constexpr i64 SLOTS = 24;  // lines that take each step of an LSTM together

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

template <bool ADDS> inline void Table::give(i64 word, float weight, float* __restrict to) const {
  const Tier& tier = tier_of(word);
  const i64 size = row_bytes(tier), bits = tier.bits, count = dim;
  const u8* codes = tier.codes.data() + word * size;
  const auto put = [&](i64 at, Floats x) { store(to + at, ADDS ? load(to + at) + x * weight : x); };
  const auto put_one = [&](i64 at, float x) { to[at] = ADDS ? to[at] + x * weight : x; };
  if (bits == 32 || !bits) {
    const u8* from = bits ? codes : reinterpret_cast<const u8*>(tier.mean.data());
    i64 at = 0;
    for (Floats x; at + LANES <= count; at += LANES)
      std::memcpy(&x, from + 4 * at, sizeof x), put(at, x);
    for (float x = 0; at < count; ++at) std::memcpy(&x, from + 4 * at, 4), put_one(at, x);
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
      put(first + at, load(mean + first + at) + scale * (numbers - middle));
    }
    for (; at < min(size, count - first); ++at)
      put_one(first + at,
              mean[first + at] + scale * (float(i32{codes[at]} >> i32(shift) & top) - middle));
  }
}

void Table::write(i64 word, float* to) const { give<false>(word, 1, to); }

// Adds up rows of the first tier, which has 8 bits, a cache line of the sum at a time. That keeps
// the sum in registers.
void Table::add_byte_rows(In<WeightedRow> rows, float* to) const {
  constexpr float MIDDLE = 127.5F;
  const Tier& tier = tiers[0];
  for (i64 first = 0; first < dim; first += LINE) {
    std::array<Floats, LINE / LANES> sums{};
    float total_weight = 0;
    for (const auto [row, weight] : rows) {
      const u8* codes = tier.codes.data() + row * dim + first;
      const float factor = weight * tier.scales[row];
      total_weight += weight;
      for (i64 part = 0; part < LINE / LANES; ++part) {
        Ints levels{};
        for (i64 lane = 0; lane < LANES; ++lane) levels[lane] = codes[part * LANES + lane];
        sums[part] += factor * (__builtin_convertvector(levels, Floats) - MIDDLE);
      }
    }
    for (i64 part = 0; part < LINE / LANES; ++part) {
      const i64 at = first + part * LANES;
      store(to + at, load(to + at) + sums[part] + total_weight * load(&tier.mean[at]));
    }
  }
}

void Table::add_rows(In<WeightedRow> rows, float* to) const {
  for (const auto [row, weight] : rows) prefetch_word(row);
  if (tiers.size() == 1 && tiers[0].bits == 8 && dim % LINE == 0) {
    add_byte_rows(rows, to);
    return;
  }
  for (const auto [row, weight] : rows) give<true>(row, weight, to);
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
  if (layers) project(input_weights[0], 0, 4 * width);
  for (auto* some : {&input_weights, &hidden_weights, &projections})
    for (Weights& weights : *some) weights.quantise();
  if (!layers) return;
  common = std::min({size * 3 / 4, i64{4096}, (8 << 20) / (20 * width)});
  prepared = Matrix(common, 5 * width);
  const Matrix vectors(common, width);
  for (i64 word = 0; word < common; ++word) this->table.write(word, vectors[word]);
  input_weights[0].apply(prepared, vectors, common);
}

Network::Room::Room(const Network& network, bool in_int8)
    : in_int8(in_int8),
      vectors(CHUNK, network.width),
      products(CHUNK, 5 * network.width),
      sums(CHUNK, 4 * network.width),
      outputs(CHUNK + SLOTS, network.width),
      cells(CHUNK + SLOTS, network.width),
      stack(CHUNK, network.width),
      projected(CHUNK, network.width),
      states(SLOTS, max(2 * network.layers * network.width, LINE)),
      state_size(2 * network.layers * network.width) {}

// Deals a chunk's lines out to slots, each of which takes the next line when its own has ended. A
// *row* is a token's place among the few steps that are planned at a time.
struct Network::Steps {
  explicit Steps(const Chunk& chunk)
      : slots(min<i64>(1 + std::count(chunk.starts + 1, chunk.starts + chunk.count, 1), SLOTS)) {}

  bool plan(const Chunk& chunk) {
    std::iota(last_rows.begin(), last_rows.begin() + slots, CHUNK);
    for (count = rows = 0; rows + slots <= CHUNK && done + rows < chunk.count; ++count) {
      for (i64 slot = 0; slot < slots; ++slot) {
        if (next[slot] == ends[slot] && dealt < chunk.count) {
          next[slot] = dealt, last_slot = slot;
          dealt = std::find(chunk.starts + dealt + 1, chunk.starts + chunk.count, 1) - chunk.starts;
          ends[slot] = dealt;
        }
        if (next[slot] == ends[slot]) continue;
        tokens[rows] = next[slot]++, before[rows] = std::exchange(last_rows[slot], rows), ++rows;
      }
      edges[count + 1] = rows;
    }
    edges[0] = 0, done += rows;
    return rows > 0;
  }

  i64 slots, count = 0, rows = 0, last_slot = 0, dealt = 0, done = 0;
  std::array<i32, SLOTS> next{}, ends{}, last_rows;
  std::array<i32, CHUNK + 1> tokens, before, edges;  // `before` is the row of the token before
};

void Network::read(const Chunk& chunk, Room& room) const {
  if (chunk.count > room.hidden_rows)
    room.hidden = Matrix(room.hidden_rows = padded(chunk.count, CHUNK), width);
  for (i64 first = 0; first < chunk.count && !layers; first += CHUNK)
    read_log_bilinear(chunk.from(first), room.hidden.from(first), room);
  if (!layers) return;
  Steps steps(chunk);
  while (steps.plan(chunk)) read_lstm(chunk, steps, room);
  copy(room.states[0], room.states[steps.last_slot], room.state_size);
}

void Network::read_lstm(const Chunk& chunk, const Steps& steps, Room& room) const {
  const i64 count = steps.rows;
  std::array<const float*, CHUNK> inputs{};  // each row's products with the input weights
  std::array<i32, CHUNK + 1> rare;
  i64 rares = 0;
  for (i64 row = 0; row < count; ++row) {
    const i32 word = rare[rares] = chunk.words[steps.tokens[row] - 1];
    inputs[row] = word < common ? prepared[word] : room.products[rares];
    rares += word >= common;
  }
  for (i64 row = 0; row < rares; ++row) table.prefetch_word(rare[row]);
  for (i64 row = 0; row < rares; ++row) table.write(rare[row], room.vectors[row]);
  if (rares) input_weights[0].apply(room.products, room.vectors, rares, room.in_int8);
  recur(0, chunk, steps, inputs.data(), room);
  for (i64 row = 0; row < count; ++row) {
    copy(room.projected[row], inputs[row] + 4 * width, width);
    inputs[row] = room.products[row];
  }
  for (i64 layer = 1; layer < layers; ++layer) {  // each reads the sum of the outputs below
    layer == 1 ? copy(room.stack[0], room.outputs[0], count * width) : void();
    input_weights[layer].apply(room.products, room.stack, count, room.in_int8);
    recur(layer, chunk, steps, inputs.data(), room);
    add(room.stack[0], room.outputs[0], count * width);
  }
  projections[0].add_to(room.projected, room.projected, layers > 1 ? room.stack : room.outputs,
                        count, room.in_int8);
  for (i64 row = 0; row < count; ++row)
    copy(room.hidden[steps.tokens[row]], room.projected[row], width);
}

void Network::recur(i64 layer, const Chunk& chunk, const Steps& steps, const float* const* inputs,
                    Room& room) const {
  const i64 width = this->width;
  const View outputs = room.outputs, cells = room.cells, sums = room.sums;
  const View states = room.states.from(0, 2 * layer * width);
  for (i64 slot = 0; slot < steps.slots; ++slot) {
    copy(outputs[CHUNK + slot], states[slot], width);
    copy(cells[CHUNK + slot], states[slot] + width, width);
  }
  for (i64 step = 0; step < steps.count; ++step) {
    const i64 first = steps.edges[step], lines = steps.edges[step + 1] - first;
    for (i64 line = 0; line < lines; ++line) {
      copy(room.vectors[line], outputs[steps.before[first + line]], width);
      prefetch_row(inputs[first + line], 5 * width);
    }
    hidden_weights[layer].apply(sums, room.vectors, lines, room.in_int8);
    for (i64 line = 0; line < lines; ++line) {
      const float *own = inputs[first + line], *before = cells[steps.before[first + line]];
      for (i64 at = 0; at < width; at += LANES) {
        // By the weights' scales, these are e^-x for a sigmoid and e^-2x for the tanh.
        const auto gate = [&](i64 n) {
          return exp(load(sums[line] + n * width + at) + load(own + n * width + at));
        };
        const Floats input = gate(0), forget = gate(1), candidate = gate(2), output = gate(3);
        store(cells[first + line] + at,
              load(before + at) / (1 + forget) + (1 - candidate) / ((1 + input) * (1 + candidate)));
        store(sums[line] + at, output);
      }
    }
    // In a loop of its own, since one long chain of steps would leave the processor idle.
    for (i64 line = 0, row = first; line < lines; ++line, ++row) {
      for (i64 at = 0; at < width; at += LANES) {
        const Floats cell = exp(-2 * load(cells[row] + at));
        store(outputs[row] + at, (1 - cell) / ((1 + load(sums[line] + at)) * (1 + cell)));
      }
      if (chunk.starts[steps.tokens[row]]) fill(outputs[row], width), fill(cells[row], width);
    }
  }
  for (i64 slot = 0; slot < steps.slots; ++slot) {
    copy(states[slot], outputs[steps.last_rows[slot]], width);
    copy(states[slot] + width, cells[steps.last_rows[slot]], width);
  }
}

void Network::read_log_bilinear(const Chunk& chunk, View hidden, Room& room) const {
  std::array<bool, CHUNK> is_beyond{};  // its history's start
  for (i64 back = 0; back < span; ++back) {
    for (i64 token = 0; token < chunk.count; ++token) {
      float* to = room.vectors[token];
      is_beyond[token] ? fill(to, width) : table.write(chunk.words[token - back - 1], to);
      is_beyond[token] |= chunk.starts[token - back] != 0;
    }
    back ? projections[back].add_to(hidden, hidden, room.vectors, chunk.count, room.in_int8)
         : projections[0].apply(hidden, room.vectors, chunk.count, room.in_int8);
  }
}

}  // namespace NCE_ISA
