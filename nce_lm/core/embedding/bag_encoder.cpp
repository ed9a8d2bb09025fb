#include "embedding/bag_encoder.h"

namespace NCE_ISA {
namespace {

constexpr i64 NUM_ASCII_CODES = 128;

// Flags the commonest marks of ASCII's punctuation: those from ! to /, and from : to @.
inline ByteFlags flag_punctuation(Bytes bytes) {
  return (bytes - '!' <= '/' - '!') | (bytes - ':' <= '@' - ':');
}

}  // namespace

BagEncoder::BagEncoder(const SubwordModel* model, NormaliseCharacter normalise_character,
                       EncodeWord encode_word)
    : model(model),
      normalise_character(std::move(normalise_character)),
      encode_word(std::move(encode_word)) {
  for (i64 code = 0; model != nullptr && code < NUM_ASCII_CODES; ++code) {
    ascii_forms.push_back(this->normalise_character(code));
  }
}

std::tuple<vector<i32>, vector<i32>> BagEncoder::encode(In<u8> texts, In<i64> text_ends) {
  require(len(texts) < INT32_MAX / 4 && std::ranges::is_sorted(text_ends));
  // A piece starts with the separator before its word. If punctuation ends a word, it starts a
  // piece too, so that "word" and "word," share an entry of the cache.
  const bool splits_punctuation = model != nullptr && model->splits_punctuation();
  const auto flag_starts = [splits_punctuation](Bytes previous, Bytes current) {
    const ByteFlags ends_word = flag_punctuation(current) & ~flag_separators(previous);
    return splits_punctuation ? flag_separators(current) | ends_word : flag_separators(current);
  };

  vector<i32> starts{0};
  starts.reserve(text_ends.size() + 1);
  num_ids = 0;
  const u8* origin = nullptr;
  for_each_batch_of_pieces(" ", texts, flag_starts, [&](Pieces pieces) {
    std::array<i64, MAX_BATCH_PIECES> first_ids;
    look_up_pieces(pieces, first_ids);

    // With the space that was put first, a text's end is the offset of its line feed. That starts
    // the first piece of the next text.
    origin = origin == nullptr ? pieces.boundaries[0] : origin;
    const In<const u8*> piece_starts = pieces.boundaries.first(pieces.size());
    while (len(starts) <= len(text_ends)) {
      const auto offset_of = [&](const u8* start) { return start - origin; };
      const i64 end = text_ends[len(starts) - 1];
      const auto next_piece = std::ranges::lower_bound(piece_starts, end, {}, offset_of);
      if (next_piece == piece_starts.end()) {
        return;
      }
      starts.push_back(i32(first_ids[next_piece - piece_starts.begin()]));
    }
  });
  require(num_ids <= INT32_MAX);
  starts.resize(text_ends.size() + 1, i32(num_ids));
  return {std::move(starts), vector<i32>(ids.begin(), ids.begin() + num_ids)};
}

// Appends the pieces' ids to `ids`, and notes where those of each piece start.
void BagEncoder::look_up_pieces(Pieces pieces, Out<i64> first_ids) {
  std::array<PieceCache::Key, MAX_BATCH_PIECES> keys;
  std::array<PieceCache::Set*, MAX_BATCH_PIECES> sets;
  for (i64 i = 0; i < pieces.size(); ++i) {
    keys[i] = PieceCache::Key(pieces[i]);
    sets[i] = &cache.find_set(keys[i]);
    prefetch(sets[i]);
  }

  // There is always room for the rest of the batch, if each of its pieces has its ids inline.
  const auto make_room = [&](i64 num_needed) {
    const i64 size = num_needed + MAX_BATCH_PIECES * PieceCache::MAX_INLINE_IDS;
    if (len(ids) < size) {
      ids.resize(2 * size);
    }
  };
  i64 end = num_ids;
  make_room(end);
  for (i64 i = 0; i < pieces.size(); ++i) {
    first_ids[i] = end;
    const PieceCache::Entry* entry = sets[i]->find(keys[i]);
    if (entry != nullptr && !entry->is_spilled()) [[likely]] {
      std::memcpy(&ids[end], entry->ids.data(), sizeof entry->ids);
      end += entry->num_inline_ids();
      continue;
    }
    const In<i32> found =
        entry != nullptr ? cache.get_spilled_ids(*entry) : encode_new_piece(as_text(pieces[i]));
    make_room(end + len(found));
    std::ranges::copy(found, ids.begin() + end);
    if (entry == nullptr) {
      misses.push_back({keys[i], end, end + len(found)});
    }
    end += len(found);
  }
  num_ids = end;

  // Adding to the cache may move its sets, so it waits until now.
  for (const Miss& miss : misses) {
    cache.add(miss.key, In<i32>(ids).subspan(miss.first_id, miss.end_id - miss.first_id));
  }
  misses.clear();
}

In<i32> BagEncoder::encode_new_piece(Text piece) {
  piece_ids.clear();
  if (piece[0] == ' ' || piece[0] == '\n') {
    piece.remove_prefix(1);
  }
  if (piece.empty()) {
    return piece_ids;
  }
  if (model == nullptr || !normalise(piece)) {
    piece_ids = encode_word(piece);
    return piece_ids;
  }
  for (Text rest = normalised; !rest.empty();) {
    const size_t size = min(rest.find(' '), rest.size());
    if (size > 0) {
      model->append_subwords(rest.substr(0, size), workspace, piece_ids);
    }
    rest.remove_prefix(min(size + 1, rest.size()));
  }
  return piece_ids;
}

// Writes the word's normal form to `normalised`. Returns false if only Python can find that.
bool BagEncoder::normalise(Text word) {
  normalised.clear();
  while (!word.empty()) {
    const DecodedCharacter character = decode_first(word);
    const NormalForm& form = normal_form(character.code);
    if (!form) {
      return false;
    }
    if (form->size() == 1) [[likely]] {
      normalised.push_back(form->front());
    } else {
      normalised += *form;
    }
    word.remove_prefix(character.size);
  }
  return true;
}

inline const BagEncoder::NormalForm& BagEncoder::normal_form(i64 code) {
  if (code < NUM_ASCII_CODES) {
    return ascii_forms[code];
  }
  auto entry = other_forms.find(code);
  if (entry == other_forms.end()) {
    entry = other_forms.emplace(code, normalise_character(code)).first;
  }
  return entry->second;
}

}  // namespace NCE_ISA
