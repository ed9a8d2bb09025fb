#include "text/bpe.h"

namespace NCE_ISA {
namespace {

// The misses are merged once this many ids or symbols are waiting. On English, more gains nothing.
constexpr i64 MAX_WAITING_IDS = 4096;

// A piece starts at a separator, and where ASCII has something else after a letter. A pre-token
// always starts there too. So "word," is two pieces, which keeps the cache several times smaller.
constexpr auto flag_piece_starts = [](Bytes previous, Bytes current) {
  const auto flag_letters = [](Bytes bytes) {
    constexpr u8 LOWER_CASE_BIT = 0x20;
    return (bytes | LOWER_CASE_BIT) - 'a' <= 'z' - 'a';
  };
  const ByteFlags ends_letters = flag_letters(previous) & ~flag_letters(current) & (current < 0x80);
  return flag_separators(current) | ends_letters;
};

// Returns a list of words without its first space, its third, and so on.
vector<u8> join_pairs(In<u8> list) {
  vector<u8> joined(list.size());
  i64 size = 0;
  i64 num_spaces = 0;
  for (const u8 byte : list) {
    const i64 is_space = i64{byte == ' '};
    num_spaces += is_space;
    joined[size] = byte;
    size += 1 - (is_space & num_spaces);  // It has no branch, since words are of any length.
  }
  joined.resize(size);
  return joined;
}

}  // namespace

BpeModel::BpeModel(const PreTokenizer& pre_tokenizer, In<u8> token_list, In<u8> merge_list,
                   In<u8> byte_token_list, bool is_byte_level, bool adds_prefix_space)
    : pre_tokenizer(pre_tokenizer), adds_prefix_space(adds_prefix_space) {
  WordTable tokens;
  tokens.reserve(std::ranges::count(token_list, ' ') + 1);
  const i64 num_tokens = len(tokens.find_or_add_all(token_list));
  require(tokens.size() == num_tokens, "it has a token twice");
  require(num_tokens < MergeTable::NO_TOKEN, "it has too many tokens");
  line_end_id = i32(num_tokens);
  const auto find_tokens = [&](In<u8> list) {
    vector<i32> ids = tokens.find_or_add_all(list);
    require(tokens.size() == num_tokens, "it lacks a token");
    return ids;
  };

  byte_ids = find_tokens(byte_token_list);
  require(len(byte_ids) == 256);
  if (!is_byte_level) {
    for (i32 token = 0; token < num_tokens; ++token) {
      const DecodedCharacter character = decode_first(tokens[token]);
      if (character.size >= len(tokens[token])) {
        character_ids.resize(max(character.code + 1, len(character_ids)), NONE);
        character_ids[character.code] = token;
      }
    }
  }

  const vector<i32> merge_halves = find_tokens(merge_list);
  const bool has_single_spaces = len(merge_halves) == std::ranges::count(merge_list, ' ') + 1;
  require(has_single_spaces || merge_list.empty(), "a merge has an empty token");
  merges = MergeTable(merge_halves, find_tokens(join_pairs(merge_list)));
}

vector<i32> BpeEncoder::encode(In<u8> text, In<i32> id_map) {
  require(id_map.empty() || len(id_map) == model.line_end_id + 1);
  vector<i32> ids;
  ids.reserve(len(text) / 3 + 8);  // enough for ordinary prose
  const Text prefix = model.adds_prefix_space ? " " : "";
  for_each_batch_of_pieces(prefix, text, flag_piece_starts, [&](Pieces pieces) {
    look_up_pieces(pieces);
    if (num_found_ids + merger.size() >= MAX_WAITING_IDS) {
      append_waiting_ids(ids);
    }
  });
  append_waiting_ids(ids);
  if (!id_map.empty()) {
    for (i32& id : ids) {
      id = id_map[id];
    }
  }
  return ids;
}

// Appends each piece either to `found_ids` or to `misses`.
void BpeEncoder::look_up_pieces(Pieces pieces) {
  std::array<PieceCache::Key, MAX_BATCH_PIECES> keys;
  std::array<PieceCache::Set*, MAX_BATCH_PIECES> sets;
  for (i64 i = 0; i < pieces.size(); ++i) {
    keys[i] = PieceCache::Key(pieces[i]);
    sets[i] = &cache.find_set(keys[i]);
    prefetch(sets[i]);
  }

  // A piece has at most an id for each byte, and one more if its line end also stands for a space.
  const i64 max_ids = num_found_ids + pieces.size() * (PieceCache::MAX_PIECE_BYTES + 1);
  found_ids.resize(max(len(found_ids), max_ids));
  i32* end = &found_ids[num_found_ids];
  for (i64 i = 0; i < pieces.size(); ++i) {
    const PieceCache::Entry* entry = sets[i]->find(keys[i]);
    if (entry == nullptr) [[unlikely]] {
      add_miss(as_text(pieces[i]), keys[i], end - found_ids.data());
    } else if (entry->is_spilled()) [[unlikely]] {
      end = std::ranges::copy(cache.get_spilled_ids(*entry), end).out;
    } else {
      // Both places are copied, since a branch on the number of ids would often be mispredicted.
      const i64 num_ids = entry->num_inline_ids();
      std::memcpy(end, entry->ids.data(), sizeof entry->ids);
      end += num_ids;
    }
  }
  num_found_ids = end - found_ids.data();
}

void BpeEncoder::add_miss(Text piece, const PieceCache::Key& key, i64 position) {
  const i64 first_symbol = merger.size();
  split_into_symbols(piece);
  misses.push_back({key, position, first_symbol, merger.size()});
}

// Adds a piece's pre-tokens to the merger, as the tokens that merging starts from.
void BpeEncoder::split_into_symbols(Text piece) {
  bool has_space = piece[0] == ' ';
  if (piece[0] == '\n') {
    i32* symbol = merger.start_pre_token(1);
    *symbol = model.line_end_id;
    merger.finish_pre_token(symbol + 1);
    has_space = model.adds_prefix_space;
    piece.remove_prefix(1);
  } else if (has_space) {
    piece.remove_prefix(1);
  }

  const In<i32> character_ids = model.character_ids;
  while (!piece.empty()) {
    i32* symbol = merger.start_pre_token(1 + len(piece));
    if (has_space) {
      *symbol++ = model.byte_ids[' '];
    }
    const auto append_character = [&](i64 code, Text bytes) {
      if (code < len(character_ids) && character_ids[code] != NONE) {
        *symbol++ = character_ids[code];
        return;
      }
      for (const char byte : bytes) {
        *symbol++ = model.byte_ids[u8(byte)];
      }
    };
    piece.remove_prefix(model.pre_tokenizer.read_first(piece, has_space, append_character));
    merger.finish_pre_token(symbol);
    has_space = false;
  }
}

// Merges and caches the misses, and appends their ids and the found ones in the order of the text.
void BpeEncoder::append_waiting_ids(vector<i32>& ids) {
  merger.merge_all();
  i64 num_appended = 0;  // of the found ids
  for (const Miss& miss : misses) {
    const In<i32> miss_ids = merger.take_tokens(miss.first_symbol, miss.end_symbol);
    cache.add(miss.key, miss_ids);
    ids.insert(ids.end(), found_ids.begin() + num_appended, found_ids.begin() + miss.position);
    ids.insert(ids.end(), miss_ids.begin(), miss_ids.end());
    num_appended = miss.position;
  }
  ids.insert(ids.end(), found_ids.begin() + num_appended, found_ids.begin() + num_found_ids);
  num_found_ids = 0;
  misses.clear();
  merger.clear();
}

}  // namespace NCE_ISA
