// A trained network, laid out for scoring. It turns each token's history into a hidden vector.
#pragma once

#include <functional>
#include <string>

#include "simd/matmul.h"
#include "tables/embedding_table.h"

namespace NCE_ISA {

// The tokens that go through each stage of scoring together, so that their rows stay in the cache.
constexpr i64 CHUNK_SIZE = 256;

// Returns a model's weight by its name in torch, and checks that it has `size` numbers.
using WeightReader = std::function<In<float>(const std::string& name, i64 size)>;

// Consecutive tokens of a text. Both arrays may also be read at negative indices, for the tokens
// before, as far back as the model sees.
struct TokenRange {
  const i32* words;
  const u8* starts_history;  // whether each token is the first of its line or stream
  i64 size;

  TokenRange chunk_at(i64 first) const {
    return {words + first, starts_history + first, min(size - first, CHUNK_SIZE)};
  }
};

// The network is one of two kinds, and it is only read, so threads share it.
//
// An LSTM has `num_layers` > 0. A token's hidden vector is a linear projection of the previous
// word's vector, and of the sum of the layers' outputs after they have read that word.
//
// A log-bilinear network has `span` > 0. A token's hidden vector is a linear projection of the
// vectors of the previous `span` words.
class Network {
 public:
  Network(const WeightReader& read_weight, EmbeddingTable input_table, i64 vocab_size, i64 dim,
          i64 num_layers, i64 span);

  // One thread's buffers, with the recurrent state that it carries from call to call.
  class Workspace {
   public:
    Workspace(const Network& network, bool use_int8);

    // The `Network::state_size()` floats of the LSTM's state: each layer's output, then its cell.
    float* recurrent_state() const { return slot_states[0]; }

    Matrix hidden;  // [tokens, dim]: the result of the latest `compute_hidden`

   private:
    friend class Network;
    bool use_int8;
    i64 hidden_capacity = 0;
    vector<const float*> rows_of_terms;  // where each token of a chunk has its input terms
    Matrix slot_states;                  // the recurrent state of each line that is under way
    // These have a row for each token of a chunk.
    Matrix inputs;          // the left operand of the next matrix product
    Matrix input_terms;     // a layer's input times its input weights
    Matrix hidden_terms;    // its previous output times its hidden weights, plus its bias
    Matrix summed_outputs;  // of the layers so far
    Matrix projected;
    // These two have extra rows at the end, for the state with which each slot enters the chunk.
    Matrix outputs;
    Matrix cells;
  };

  // Fills `workspace.hidden` for the tokens. An LSTM starts from the workspace's recurrent state,
  // and leaves there the state that predicted the last token. So it has read only the words before
  // that token, and the next call starts by reading it.
  void compute_hidden(const TokenRange& tokens, Workspace& workspace) const;

  // Does the same for one token, with a recurrent state of the caller's.
  void advance(const TokenRange& token, float* recurrent_state, Workspace& workspace) const {
    copy(workspace.recurrent_state(), recurrent_state, state_size());
    compute_hidden(token, workspace);
    copy(recurrent_state, workspace.recurrent_state(), state_size());
  }

  i64 state_size() const { return 2 * num_layers * padded_dim; }

  i64 dim;
  i64 padded_dim;
  i64 num_layers;
  i64 span;

 private:
  struct LstmLayer {
    LinearLayer from_input;
    LinearLayer from_hidden;  // It has the layer's bias.
  };
  struct Schedule;

  LstmLayer load_lstm_layer(const WeightReader& read_weight, i64 layer) const;
  void precompute_frequent_words(i64 vocab_size);

  template <class Width> void run_lstm(const TokenRange& tokens, const Schedule& schedule,
                                       Width width, Workspace& workspace) const;
  void compute_word_terms(const TokenRange& tokens, const Schedule& schedule,
                          const float** input_terms, Workspace& workspace) const;
  template <class Width>
  void run_lstm_layer(i64 layer, const TokenRange& tokens, const Schedule& schedule,
                      const float* const* input_terms, Width width, Workspace& workspace) const;
  void run_log_bilinear(const TokenRange& chunk, View hidden, Workspace& workspace) const;

  EmbeddingTable input_table;
  vector<LstmLayer> layers;
  // For a log-bilinear network, the projection of the word at each distance. For an LSTM, only the
  // projection of its output: that of the word is a fifth block of layers[0].from_input.
  vector<LinearLayer> projections;
  // layers[0].from_input, applied in advance to the words with the lowest ids.
  Matrix frequent_word_terms;
  i64 num_frequent_words = 0;
};

}  // namespace NCE_ISA
