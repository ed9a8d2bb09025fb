// Detects records that mostly repeat themselves, as spam and stuck generators do.
#pragma once

#include "common.h"

namespace NCE_ISA {

// Returns 1 for each record that is repetitive, and 0 for each other. The records lie end to end in
// `text`, and `sizes` has their lengths in bytes.
//
// A *shingle* is the run of 32 bytes that starts at some offset, or a shorter run in a short
// record. A record is repetitive if it has at most a third as many distinct shingles as bytes. A
// song with a refrain, or a table with a frame, stays far above that.
vector<u8> flag_repetitive_records(In<u8> text, In<i64> sizes);

}  // namespace NCE_ISA
