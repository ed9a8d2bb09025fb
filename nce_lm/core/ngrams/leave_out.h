// Takes a record's own n-grams back out of the counts. `lm/ngrams/leave_out.py` says why.
#pragma once

#include "ngrams/count_reader.h"

namespace NCE_ISA {

// A text of whole records. A record is one or more lines, and the text's last may be unfinished.
struct RecordText {
  In<i32> words;
  In<i64> record_ends;  // the position after each record's last token
  // Whether the text is known to be the corpus. Usually, an n-gram that the counts lack shows that
  // its line was not counted. In the corpus it is taken to have been pruned, wherever it could be.
  bool is_corpus;
};

// For the tokens of the records from `first_record` up to `end_record`, writes the counts that each
// would have if its own record had not been counted. `counts` is [4, order - 1, all tokens].
//
// Only the lines that were counted, or that are near copies of such lines, are subtracted.
// `is_counted` gets a 1 for each of their tokens. `index` may be null.
void leave_out_records(const Trie& trie, const HashIndex* index, const RecordText& text,
                       i64 first_record, i64 end_record, Out<float> counts, Out<u8> is_counted);

}  // namespace NCE_ISA
