// Finds the lines of a corpus that are near copies of earlier text, for Python's `text/repeats`.
//
// A *shingle* is a run of a fixed number of bytes. Each line is cut into *pieces* of under 256
// bytes, and each piece has a few *anchors*: its shingles with the lowest hashes, as in MinHash. A
// hash table remembers where each anchor last occurred, which suggests where the piece was copied
// from. The piece is then compared with that text, so a common phrase alone condemns nothing.
#pragma once

#include <array>

#include "common.h"

namespace NCE_ISA {

// Returns the end of the first line that ends at or after `stop`, for lines from `start` on. A very
// long line counts as several.
i64 find_block_end(In<u8> text, i64 start, i64 stop);

// The search within one block of lines of clean text. It has three stages: the constructor,
// `record_anchors` and `find_copies`. The second must be run on all the blocks in order. The others
// are most of the work, and different blocks can go through them at the same time.
class NearCopySearch {
 public:
  // Finds the anchors of the lines from the offset `start` to `end`. `sizes` has three numbers of
  // bytes: an anchor, a shingle for comparing, and the least that a near copy must share.
  NearCopySearch(In<u8> text, i64 start, i64 end, In<i64> sizes);

  // `slots` is the hash table, which starts as zeros and is passed to every block.
  void record_anchors(Out<u64> slots);

  // Returns the near copies' start and end offsets, as [lines, 2]. Each shares at least
  // `min_copied_fraction` of its bytes. An exact copy of a whole line is not reported, since those
  // have rules of their own.
  vector<i64> find_copies(double min_copied_fraction);

 private:
  static constexpr i64 ANCHORS_PER_PIECE = 4;

  struct Line {
    i64 start;
    i64 end;  // after its line feed
    i64 copied_bytes = 0;
    bool is_exact_copy = false;

    i64 size() const { return end - start; }
  };

  struct Piece {
    i64 line_index;
    i64 start;
    i64 end;
    std::array<u64, ANCHORS_PER_PIECE> anchors;
    // How many bytes back each anchor last occurred, or 0 if it is new.
    std::array<i64, ANCHORS_PER_PIECE> distances;
  };

  In<u8> bytes(i64 start, i64 end) const { return text.subspan(start, end - start); }
  void add_pieces(const Line& line);
  bool is_exact_copy(const Line& line, i64 distance) const;
  void compare_piece(const Piece& piece, Line& line) const;

  In<u8> text;
  i64 anchor_size;
  i64 shingle_size;
  i64 min_copied_bytes;
  vector<Line> lines;  // those that are long enough to be near copies
  vector<Piece> pieces;
};

}  // namespace NCE_ISA
