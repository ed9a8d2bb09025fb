// Applies the merges of a byte-pair encoding to many pre-tokens at once.
#pragma once

#include "text/merge_table.h"

namespace NCE_ISA {

// A pre-token starts as a row of *symbols*, each of which holds one token. Each step applies its
// merge of the lowest priority number, and the leftmost of equal ones, until none applies.
//
// A step must wait for the look-ups of the step before it. So the pre-tokens take turns, one step
// each, and the processor overlaps their work.
//
// The pre-tokens lie end to end in a doubly linked list, with a symbol of NO_TOKEN between them. A
// merge leaves its result in the left symbol, and NO_TOKEN in the right one.
class Merger {
 public:
  explicit Merger(const MergeTable& merges) : merges(merges) { clear(); }

  // Forgets all the symbols.
  void clear();
  // Returns the position that the next symbol will have.
  i64 size() const { return num_symbols; }

  // Returns where to write the tokens of a new pre-token, with room for `max_symbols` of them.
  i32* start_pre_token(i64 max_symbols) {
    if (num_symbols + max_symbols >= len(tokens)) {
      grow(num_symbols + max_symbols + 1);
    }
    return &tokens[num_symbols];
  }
  // Adds that pre-token, whose last token lies just before `end`.
  void finish_pre_token(const i32* end);

  // Finishes merging every pre-token that has been added.
  void merge_all();
  // Returns the tokens that are left between two positions. It moves them together in place, so it
  // may be called only once for them.
  In<i32> take_tokens(i64 start, i64 end);

 private:
  // A pre-token that may have merges left.
  struct Task {
    i32 start;
    i32 num_pairs;   // of neighbouring symbols, before any merge
    i32 next_merge;  // the position of its left symbol
  };

  void grow(i64 capacity);
  void link_new_symbols();
  void merge_in_turns();
  void merge_long(const Task& task);
  i32 find_lowest_key(const Task& task) const;
  void merge_at(i32 position);
  void update_priorities(i32 position);

  const MergeTable& merges;
  i64 num_symbols = 0;
  i64 num_linked = 0;  // The symbols before this position have been merged.

  // These have an entry for each symbol, and some to spare.
  vector<i32> tokens;
  vector<i32> priorities;  // of merging it with the next symbol
  vector<i32> previous;
  vector<i32> next;

  vector<Task> tasks;
  vector<Task> long_tasks;
};

}  // namespace NCE_ISA
