// The layout of an LSTM's terms, which the scorer and the trainer share.
#pragma once

#include "common.h"

namespace NCE_ISA {

// *Terms* are what is summed before a gate's sigmoid or tanh: one set comes from the layer's input,
// and one from its previous output. A row of terms has a block of `dim` numbers for each gate, in
// torch's order. These gates have nothing to do with the one in gate.h.
//
//   cell = sigmoid(forget gate) · previous cell + sigmoid(input gate) · tanh(candidate)
//   output = sigmoid(output gate) · tanh(cell)
enum LstmGate : u8 { INPUT_GATE, FORGET_GATE, CANDIDATE, OUTPUT_GATE };
constexpr i64 NUM_LSTM_GATES = 4;

// An input word's terms have a fifth block: what its vector adds directly to the hidden vector.
constexpr i64 WORD_PROJECTION = NUM_LSTM_GATES;
constexpr i64 NUM_WORD_BLOCKS = NUM_LSTM_GATES + 1;

}  // namespace NCE_ISA
