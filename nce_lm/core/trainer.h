// The training step of an LSTM under NCE. `training/step.py` is its reference.
//
// Each thread learns from a *share* of the batch's sequences. Then each adds up and applies its own
// part of the gradients, in the shares' order, so that the result does not depend on timing.
#pragma once

#include <memory>

#include "evidence.h"
#include "nce.h"
#include "optimizers.h"
#include "team.h"

namespace NCE_ISA {

// In the order of a `LanguageModel`'s parameters. Without counts, PROJECTION_BIAS is the last.
enum Role : u8 {
  GAMMA,
  INPUT_WEIGHT,
  HIDDEN_WEIGHT,
  BIAS,
  PROJECTION,
  PROJECTION_BIAS,
  OF_COUNTS,
  INNER_BIAS,
  OF_HIDDEN,
  GATE_OUTPUT,
  GATE_BIAS
};

struct TrainerSettings {
  i64 dim, window, sequences, samples, shares;
  Objective objective;
  bool learns_gamma, in_bf16;
  double noise_ratio, log_z_penalty, activation_penalty, least_reliance;
  float input_dropout, dropout;
  double weight_decay;
};

// [window, sequences]
struct Batch {
  In<i32> inputs, targets;
  In<u8> starts;
  In<i64> places;  // in the corpus
  In<i64> noise;
  i64 seed;  // of dropout
};

class Trainer {
 public:
  // With one table, it is tied. `state` is the sequences' outputs, and then their cells.
  Trainer(const TrainerSettings& settings, vector<Parameter> parameters, vector<Embedding> tables,
          In<float> log_unigram, In<float> log_q, Out<float> outputs, Out<float> cells,
          const Counted& counts);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  // Gives the loss. The rows are due so much decay in all, since training began.
  double step(const Batch& batch, i64 steps, double rate, float row_rate, float decay_due);

 private:
  class Share;
  TrainerSettings settings;
  vector<Parameter> parameters;
  vector<Embedding> tables;
  In<float> log_unigram, log_q;
  Out<float> last_outputs, last_cells;
  Counted counts;
  Batch batch{};
  Rates rates{};
  vector<std::unique_ptr<Share>> shares;
  std::unique_ptr<Team> team;
};

}  // namespace NCE_ISA
