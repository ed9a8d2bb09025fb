// Turns texts into bags of token ids, for any tokenizer whose tokens never cross a space.
// `embedding/encoders.py` sets it up.
#pragma once

#include <optional>
#include <tuple>
#include <unordered_map>

#include "embedding/subword_model.h"
#include "text/piece_cache.h"
#include "text/pieces.h"

namespace NCE_ISA {

// It cuts clean text into pieces, which are words or their parts. Nearly every piece of a text with
// spaces has come before, and is found in a cache. A new one is normalised a character at a time,
// and cut up by the `SubwordModel`. Where that cannot be done, Python is asked for its ids.
//
// It belongs to one thread. After a call has thrown, it must not be used again.
class BagEncoder {
 public:
  // Returns what a character is normalised to, with a space wherever a word ends. Returns nothing
  // if that depends on the characters around it.
  using NormaliseCharacter = std::function<std::optional<std::string>(i64 code)>;
  // Returns the ids of a word that has not been normalised.
  using EncodeWord = std::function<vector<i32>(Text word)>;

  // `model` may be null, and `encode_word` then gets every new word.
  BagEncoder(const SubwordModel* model, NormaliseCharacter normalise_character,
             EncodeWord encode_word);

  // Returns the `starts` and the `rows` of a bag for each text. `text_ends` has the offset just
  // after each text, which must be empty or end with a line feed.
  std::tuple<vector<i32>, vector<i32>> encode(In<u8> texts, In<i64> text_ends);

 private:
  struct Miss {
    PieceCache::Key key;
    i64 first_id;
    i64 end_id;
  };
  using NormalForm = std::optional<std::string>;

  void look_up_pieces(Pieces pieces, Out<i64> first_ids);
  In<i32> encode_new_piece(Text piece);
  bool normalise(Text word);
  const NormalForm& normal_form(i64 code);

  const SubwordModel* model;
  NormaliseCharacter normalise_character;
  EncodeWord encode_word;
  PieceCache cache;
  vector<NormalForm> ascii_forms;
  std::unordered_map<i64, NormalForm> other_forms;

  vector<i32> ids;  // Only the first `num_ids` count.
  i64 num_ids = 0;
  vector<Miss> misses;  // of the batch of pieces in hand
  std::string normalised;
  vector<i32> piece_ids;
  SubwordModel::Workspace workspace;
};

}  // namespace NCE_ISA
