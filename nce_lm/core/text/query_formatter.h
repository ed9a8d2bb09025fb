// Formats scored tokens as KenLM's `query` does. `pipelines/score/kenlm_query.py` describes that.
#pragma once

#include "common.h"

namespace NCE_ISA {

// It is given all the tokens of an output in order, any number at a time, and keeps their totals.
class QueryFormatter {
 public:
  struct Settings {
    i64 end_id;
    i64 unk_id;
    i64 first_order;  // that is printed for a line's first token
    i64 max_order;
  };
  explicit QueryFormatter(const Settings& settings)
      : settings(settings), order(settings.first_order) {}

  // Returns the output for the next tokens. Token i is written as spellings[starts[i]:ends[i]]. Its
  // id is negative if it is unknown, and its log-probability is NaN if its record was skipped.
  //
  // `record_ends` has the position after each record that ends among these tokens, and
  // `record_log_probs` has the totals of those records. All the logarithms given are natural.
  // Unless it `lists_line_ends`, </s> is neither printed nor counted.
  vector<u8> format(In<u8> spellings, In<i64> starts, In<i64> ends, In<i32> ids,
                    In<double> log_probs, In<i64> record_ends, In<double> record_log_probs,
                    bool lists_line_ends);

  // These are sums over all the tokens that have been printed.
  i64 num_tokens = 0;
  i64 num_oov = 0;
  double nats = 0;
  double known_nats = 0;  // of the tokens that are in the vocabulary

 private:
  char* write_token(char* out, i32 id, double log_prob);
  char* write_record_total(char* out, double log_prob);

  Settings settings;
  i64 order;                  // of the next token
  i64 num_oov_in_record = 0;  // so far
};

}  // namespace NCE_ISA
