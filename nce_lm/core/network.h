// A trained network, laid out for scoring: from a history to its hidden vector.
#pragma once

#include <functional>
#include <string>

#include "matmul.h"

namespace NCE_ISA {

constexpr i64 CHUNK = 256;  // tokens that go through each stage together
constexpr i64 SPAN = 8192;  // tokens that the network reads together, so as to have many lines

// Gives a model's weight by its name, and checks that it has that many numbers.
using Weight = std::function<In<float>(const std::string& name, i64 size)>;

// Words' vectors, read where they are mapped. `storage/exported.py` describes the tiers.
class Table {
 public:
  struct Tier {
    i64 rows, bits;
    In<u8> codes;
    In<float> scales, mean;
  };
  Table(const vector<Tier>& tiers, i64 size, i64 dim);
  void write(i64 word, float* to) const;  // it leaves the padding as it is
  void add_rows(In<WeightedRow> rows, float* to) const;
  void prefetch_word(i64 word) const;

 private:
  i64 row_bytes(const Tier& tier) const { return (dim * tier.bits + 7) / 8; }
  template <bool ADDS> void give(i64 word, float weight, float* to) const;
  void add_byte_rows(In<WeightedRow> rows, float* to) const;
  const Tier& tier_of(i64& word) const;
  vector<Tier> tiers;
  i64 dim;
};

// Some tokens of a text. `words[-1]` and those before it are there too, as far as the network sees.
struct Chunk {
  const i32* words;
  const u8* starts;  // whether each token is the first of its history
  i64 count;

  Chunk from(i64 first) const { return {words + first, starts + first, min(count - first, CHUNK)}; }
};

// An LSTM of so many `layers`, or else a log-bilinear network of that `span`.
class Network {
 public:
  Network(const Weight& weight, Table table, i64 size, i64 dim, i64 layers, i64 span);

  struct Room {
    Room(const Network& network, bool in_int8);
    bool in_int8;
    Matrix vectors, products, sums, outputs, cells, stack, projected, hidden;
    // A row for each line that is under way, with each layer's output and cell. The first has the
    // state before the chunk, and then that after it.
    Matrix states;
    i64 state_size, hidden_rows = 0;
  };
  void read(const Chunk& chunk, Room& room) const;  // into `room.hidden`

  i64 dim, width, layers, span;

 private:
  struct Steps;
  void read_lstm(const Chunk& chunk, const Steps& steps, Room& room) const;
  void recur(i64 layer, const Chunk& chunk, const Steps& steps, const float* const* inputs,
             Room& room) const;
  void read_log_bilinear(const Chunk& chunk, View hidden, Room& room) const;

  Table table;
  // The first layer's input weights have a fifth part: the projection of the word's own vector.
  vector<Weights> input_weights, hidden_weights, projections;
  i64 common = 0;  // so many words have their products with those worked out once and for all
  Matrix prepared;
};

}  // namespace NCE_ISA
