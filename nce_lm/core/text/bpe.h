// Encodes clean text by byte-pair encoding, with the same result as the `tokenizers` library.
#pragma once

#include "text/merger.h"
#include "text/piece_cache.h"
#include "text/pieces.h"
#include "text/pre_tokenizer.h"

namespace NCE_ISA {

// A tokenizer's vocabulary and merges. It is only read, so threads share it.
class BpeModel {
 public:
  // `token_list` has the tokens in the order of their ids, with spaces between them. A line end
  // gets the next id after those. `merge_list` has the two tokens of each merge in the same way, in
  // order of priority. `byte_token_list` has the token for each of the 256 bytes.
  //
  // If it `is_byte_level`, merging starts from bytes. Otherwise it starts from characters, and only
  // a character that is not a token falls back to its bytes. If it `adds_prefix_space`, a line's
  // first word is treated as if a space came before it.
  BpeModel(const PreTokenizer& pre_tokenizer, In<u8> token_list, In<u8> merge_list,
           In<u8> byte_token_list, bool is_byte_level, bool adds_prefix_space);

 private:
  friend class BpeEncoder;

  PreTokenizer pre_tokenizer;
  MergeTable merges;
  vector<i32> byte_ids;
  vector<i32> character_ids;  // by code point, with NONE for a character that is not a token
  i32 line_end_id;
  bool adds_prefix_space;
};

// Encodes text in one thread. After a call has thrown, the encoder must not be used again.
//
// It cuts the text into pieces, each of which is one or more whole pre-tokens, with any space or
// line end before them. Nearly every piece of a text with spaces has come before, and is found in
// a cache. The others are *misses*, which wait until there are enough for the merger to be quick.
class BpeEncoder {
 public:
  explicit BpeEncoder(const BpeModel& model) : model(model), merger(model.merges) {}

  // Returns the id of each token and line end, or its entry in `id_map` unless that is empty.
  vector<i32> encode(In<u8> text, In<i32> id_map);
  i64 num_cached_pieces() const { return cache.size(); }

 private:
  struct Miss {
    PieceCache::Key key;
    i64 position;  // in `found_ids`, where its ids belong
    i64 first_symbol;
    i64 end_symbol;
  };

  void look_up_pieces(Pieces pieces);
  void add_miss(Text piece, const PieceCache::Key& key, i64 position);
  void split_into_symbols(Text piece);
  void append_waiting_ids(vector<i32>& ids);

  const BpeModel& model;
  PieceCache cache;
  Merger merger;

  // The pieces that have been looked up, but whose ids have not yet been appended to the result.
  vector<i32> found_ids;  // Only the first `num_found_ids` count.
  i64 num_found_ids = 0;
  vector<Miss> misses;
};

}  // namespace NCE_ISA
