#include "text/near_copies.h"

#include <array>
#include <cstdlib>

namespace NCE_ISA {
namespace {

constexpr i64 PIECE_BITS = 8;
constexpr i64 PIECE_SIZE = 1 << PIECE_BITS;  // in bytes
constexpr i64 PREFETCHED_PIECES = 16;
// A piece is compared with this many extra bytes on each side, since edits shift the text.
constexpr i64 ALIGNMENT_SLACK = 32;
constexpr i64 MAX_LINE_SIZE = 1 << 14;  // A longer line is judged as several.

// The hash table has buckets of four slots. A slot is 0, or else has an offset in the text in its
// low 44 bits, and a fingerprint of the anchor's hash in the rest.
constexpr i64 BUCKET_SIZE = 4;
constexpr u64 OFFSET_MASK = (u64{1} << 44) - 1;

// An anchor is a hash whose lowest PIECE_BITS are replaced by the shingle's offset in its piece.
constexpr u64 NO_ANCHOR = UINT64_MAX;

// Calls `visit(offset, hash)` for every shingle of that size, using a rolling polynomial hash.
template <class Visit> void for_each_shingle(In<u8> text, i64 size, Visit visit) {
  u64 hash = 0;
  u64 first_byte_weight = 1;
  for (i64 i = 0; i < min(size - 1, len(text)); ++i) {
    hash = hash * HASH_MULTIPLIER + text[i];
    first_byte_weight *= HASH_MULTIPLIER;
  }
  for (i64 offset = 0; offset + size <= len(text); ++offset) {
    hash = hash * HASH_MULTIPLIER + text[offset + size - 1];
    visit(offset, hash * HASH_MULTIPLIER);
    hash -= first_byte_weight * text[offset];
  }
}

// Returns the offset of the line feed that ends the line. A line over MAX_LINE_SIZE ends early, at
// the next space, or at twice that size if it has none.
i64 find_line_end(In<u8> text, i64 start) {
  const i64 soft_limit = min(start + MAX_LINE_SIZE, len(text) - 1);
  const i64 hard_limit = min(start + 2 * MAX_LINE_SIZE, len(text) - 1);
  const void* line_feed = std::memchr(&text[start], '\n', soft_limit - start);
  i64 end = line_feed != nullptr ? static_cast<const u8*>(line_feed) - text.data() : soft_limit;
  while (text[end] > ' ' && end < hard_limit) {
    ++end;
  }
  return end;
}

// Returns how many bytes of `piece` are covered by shingles that `source` has too.
i64 count_shared_bytes(In<u8> source, In<u8> piece, i64 shingle_size) {
  constexpr i64 TABLE_BITS = 11;
  std::array<u16, 1 << TABLE_BITS> fingerprints{};  // of the source's shingles
  const auto slot_for = [](u64 hash) { return hash >> (64 - TABLE_BITS); };
  const auto fingerprint_for = [](u64 hash) { return u16((hash >> 36) | 1); };
  for_each_shingle(source, shingle_size, [&](i64 /*offset*/, u64 hash) {
    fingerprints[slot_for(hash)] = fingerprint_for(hash);
  });
  i64 num_shared = 0;
  i64 covered_until = 0;
  for_each_shingle(piece, shingle_size, [&](i64 offset, u64 hash) {
    const bool is_shared = fingerprints[slot_for(hash)] == fingerprint_for(hash);
    covered_until = is_shared ? offset + shingle_size : covered_until;
    num_shared += i64{offset < covered_until};
  });
  // The last bytes start no shingle, but may be covered by one.
  const i64 num_shingles = len(piece) - shingle_size + 1;
  return num_shared + max<i64>(covered_until - num_shingles, 0);
}

u64* bucket_for(Out<u64> slots, u64 anchor) {
  const u64 num_buckets = slots.size() / BUCKET_SIZE;
  const u64 bucket = (u64{u32(anchor >> PIECE_BITS)} * num_buckets) >> 32;
  return &slots[bucket * BUCKET_SIZE];
}

// Records where an anchor is. Returns how many bytes back it last occurred, or 0 if it is new.
inline i64 record_anchor(Out<u64> slots, u64 anchor, i64 piece_start) {
  const i64 offset = piece_start + i64(anchor % PIECE_SIZE);
  const u64 fingerprint = ((anchor >> PIECE_BITS) * HASH_MULTIPLIER) & ~OFFSET_MASK;
  const auto is_same_anchor = [&](u64 entry) { return (entry & ~OFFSET_MASK) == fingerprint; };
  // If no earlier slot is empty or has this anchor, the bucket's last slot is overwritten.
  u64* bucket = bucket_for(slots, anchor);
  u64* slot = std::find_if(bucket, bucket + BUCKET_SIZE - 1,
                           [&](u64 entry) { return entry == 0 || is_same_anchor(entry); });
  const u64 old_entry = std::exchange(*slot, fingerprint | offset);
  return old_entry != 0 && is_same_anchor(old_entry) ? offset - i64(old_entry & OFFSET_MASK) : 0;
}

}  // namespace

i64 find_block_end(In<u8> text, i64 start, i64 stop) {
  require(start >= 0 && stop <= len(text));
  i64 end = start;
  while (end < stop) {
    end = find_line_end(text, end) + 1;
  }
  return end;
}

NearCopySearch::NearCopySearch(In<u8> text, i64 start, i64 end, In<i64> sizes) : text(text) {
  require(start >= 0 && end <= len(text) && len(sizes) == 3);
  require_within(sizes, 1, PIECE_SIZE);
  anchor_size = sizes[0];
  shingle_size = sizes[1];
  min_copied_bytes = sizes[2];
  for (i64 offset = start; offset < end;) {
    const Line line{.start = offset, .end = find_line_end(text, offset) + 1};
    if (line.size() > min_copied_bytes) {
      add_pieces(line);
      lines.push_back(line);
    }
    offset = line.end;
  }
}

// Cuts a line into equal pieces, and appends them. The line itself is to be appended next.
inline void NearCopySearch::add_pieces(const Line& line) {
  const i64 size = line.size() - 1;
  const i64 num_pieces = size / PIECE_SIZE + 1;
  for (i64 index = 0; index < num_pieces; ++index) {
    Piece piece{.line_index = len(lines),
                .start = line.start + size * index / num_pieces,
                .end = line.start + size * (index + 1) / num_pieces,
                .anchors = {},
                .distances = {}};
    // The shingles fall into four groups by their hashes, and each group's lowest is an anchor.
    piece.anchors.fill(NO_ANCHOR);
    for_each_shingle(bytes(piece.start, piece.end), anchor_size, [&](i64 offset, u64 hash) {
      u64& anchor = piece.anchors[(hash >> 40) % ANCHORS_PER_PIECE];
      anchor = min<u64>(anchor, (hash & ~u64{PIECE_SIZE - 1}) | offset);
    });
    pieces.push_back(piece);
  }
}

void NearCopySearch::record_anchors(Out<u64> slots) {
  require(len(slots) >= BUCKET_SIZE);
  for (i64 index = 0; index < len(pieces); ++index) {
    const Piece& upcoming = pieces[min(index + PREFETCHED_PIECES, len(pieces) - 1)];
    Piece& piece = pieces[index];
    for (i64 group = 0; group < ANCHORS_PER_PIECE; ++group) {
      prefetch(bucket_for(slots, upcoming.anchors[group]));
      if (piece.anchors[group] != NO_ANCHOR) {
        piece.distances[group] = record_anchor(slots, piece.anchors[group], piece.start);
      }
    }
  }
}

vector<i64> NearCopySearch::find_copies(double min_copied_fraction) {
  for (const Piece& piece : pieces) {
    compare_piece(piece, lines[piece.line_index]);
  }
  vector<i64> near_copies;
  for (const Line& line : lines) {
    const bool shares_enough =
        line.copied_bytes >= min_copied_bytes &&
        double(line.copied_bytes) >= min_copied_fraction * double(line.size() - 1);
    if (shares_enough && !line.is_exact_copy) {
      near_copies.insert(near_copies.end(), {line.start, line.end});
    }
  }
  return near_copies;
}

// Whether a whole line with the same bytes starts `distance` bytes earlier.
inline bool NearCopySearch::is_exact_copy(const Line& line, i64 distance) const {
  const i64 source = line.start - distance;
  const bool starts_line = source == 0 || (source > 0 && text[source - 1] == '\n');
  return starts_line && text[line.end - 1] == '\n' &&
         std::memcmp(&text[source], &text[line.start], line.size()) == 0;
}

// Compares a piece with each source that its anchors suggest, and credits its line with the best.
inline void NearCopySearch::compare_piece(const Piece& piece, Line& line) const {
  i64 max_shared = 0;
  i64 last_distance = 0;
  for (const i64 distance : piece.distances) {
    // A match within half the line's length is the line repeating itself, and not a copy.
    const bool is_new_or_too_close = distance <= line.size() / 2;
    const bool was_just_compared = std::abs(distance - last_distance) <= ALIGNMENT_SLACK;
    if (is_new_or_too_close || was_just_compared) {
      continue;
    }
    last_distance = distance;
    // The source may not overlap the line itself.
    const i64 source_start = max<i64>(piece.start - distance - ALIGNMENT_SLACK, 0);
    const i64 source_end = min(piece.end - distance + ALIGNMENT_SLACK, line.start);
    const In<u8> source = bytes(source_start, max(source_end, source_start));
    const i64 shared = count_shared_bytes(source, bytes(piece.start, piece.end), shingle_size);
    max_shared = max(max_shared, shared);
    line.is_exact_copy |= is_exact_copy(line, distance);
  }
  line.copied_bytes += max_shared;
}

}  // namespace NCE_ISA
