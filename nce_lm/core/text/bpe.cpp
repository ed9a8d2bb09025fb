#include "text/bpe.h"

#include <string>

namespace NCE_ISA {
namespace {

constexpr i64 MAX_CACHED_WORDS = 1 << 19;  // When the cache is full, it starts afresh.
constexpr i64 MAX_CACHED_WORD_BYTES = 32;

u64 pack_pair(i32 left, i32 right) { return (u64(left) << 32) | u32(right); }

}  // namespace

i64 PreTokenizer::measure_first(Text text, bool follows_space) const {
  constexpr u8 DIGIT_BIT = 2;
  if (splits_contractions && !follows_space) {
    for (const Text contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (text.starts_with(contraction)) {
        return len(contraction);
      }
    }
  }
  const DecodedCharacter first = decode_first(text);
  const u8 first_class = classes[first.code];
  const u8 run_bit = first_class & -first_class;  // its lowest bit
  const i64 max_characters = run_bit == DIGIT_BIT ? max_digit_run : max_run;
  i64 size = first.size;
  for (i64 length = 1; length < max_characters && size < len(text); ++length) {
    const DecodedCharacter next = decode_first(text.substr(size));
    if ((classes[next.code] & run_bit) == 0) {
      break;
    }
    size += next.size;
  }
  return size;
}

BpeModel::BpeModel(const PreTokenizer& pre_tokenizer, In<u8> token_list, In<u8> merge_list,
                   In<i32> byte_ids, bool is_byte_level, bool adds_prefix_space)
    : pre_tokenizer(pre_tokenizer),
      byte_ids(byte_ids.begin(), byte_ids.end()),
      adds_prefix_space(adds_prefix_space) {
  require(len(byte_ids) == 256);
  tokens.find_or_add_all(token_list);
  const i64 num_tokens = tokens.size();
  require_within(byte_ids, 0, num_tokens);
  const vector<i32> merge_halves = tokens.find_or_add_all(merge_list);
  require(tokens.size() == num_tokens && len(merge_halves) % 2 == 0);

  if (!is_byte_level) {
    for (i32 token = 0; token < num_tokens; ++token) {
      const DecodedCharacter character = decode_first(tokens[token]);
      if (character.size >= len(tokens[token])) {
        character_ids.resize(max(character.code + 1, len(character_ids)), NONE);
        character_ids[character.code] = token;
      }
    }
  }

  merges.resize(std::bit_ceil(merge_halves.size() + 1));  // so that it is under half full
  for (i64 priority = 0; priority < len(merge_halves) / 2; ++priority) {
    const i32 left = merge_halves[2 * priority];
    const i32 right = merge_halves[2 * priority + 1];
    const i64 result = tokens.find(std::string(tokens[left]).append(tokens[right]));
    require(result != NONE);
    merges[find_slot(left, right)] = {pack_pair(left, right), u32(priority), i32(result)};
  }
}

// Returns the index in `merges` of the pair's slot, or of the empty slot where it would go.
inline u64 BpeModel::find_slot(i32 left, i32 right) const {
  const u64 pair = pack_pair(left, right);
  const u64 slot_mask = merges.size() - 1;
  u64 slot = (((pair ^ (pair >> 29)) * HASH_MULTIPLIER) >> 32) & slot_mask;
  while (merges[slot].pair != pair && merges[slot].pair != NO_PAIR) {
    slot = (slot + 1) & slot_mask;
  }
  return slot;
}

vector<i32> BpeEncoder::encode(In<u8> text) {
  vector<i32> ids;
  ids.reserve(len(text) / 3 + 8);  // enough for ordinary prose
  cached_words.for_each_batch(text, [&](In<HashedWord> words) { encode_batch(words, ids); });
  return ids;
}

inline bool BpeEncoder::follows_space(const HashedWord& word) const {
  return model.adds_prefix_space || word.start[-1] == ' ';
}

// Returns the word's index in the cache, after encoding it if it is new. Returns NONE for a word
// that cannot be cached.
inline i64 BpeEncoder::find_or_cache(const HashedWord& word) {
  if (!follows_space(word)) {
    return NONE;
  }
  i64 index = cached_words.find(word);
  if (index == NONE && word.size <= MAX_CACHED_WORD_BYTES) {
    index = cached_words.add_new(word.text());
    encode_word(word.text(), true, cached_ids);
    cached_offsets.push_back(i32(len(cached_ids)));
  }
  return index;
}

void BpeEncoder::encode_batch(In<HashedWord> words, vector<i32>& ids) {
  if (cached_words.size() + len(words) > MAX_CACHED_WORDS) {
    cached_words = {};
    cached_ids = {};
    cached_offsets = {0};
  }
  cache_indices.clear();
  for (const HashedWord& word : words) {
    const i64 index = find_or_cache(word);
    cache_indices.push_back(index);
    prefetch(&cached_offsets[max<i64>(index, 0)]);
  }
  if (std::ranges::count(cache_indices, NONE) == 0) {
    append_all_cached(ids);
    return;
  }
  for (i64 i = 0; i < len(words); ++i) {
    if (cache_indices[i] == NONE) {
      encode_word(words[i].text(), follows_space(words[i]), ids);
    } else {
      append_cached(cache_indices[i], ids);
    }
  }
}

// `ids` may be `cached_ids` itself.
inline void BpeEncoder::append_cached(i64 cache_index, vector<i32>& ids) const {
  for (i64 i = cached_offsets[cache_index]; i < cached_offsets[cache_index + 1]; ++i) {
    ids.push_back(cached_ids[i]);
  }
}

// Appends the ids of a batch whose words are all in the cache. It copies four ids at a time, even
// for a word that has fewer, since a branch on the exact number would often be mispredicted. The
// next word overwrites the excess, and both vectors get spare space for it at their ends.
void BpeEncoder::append_all_cached(vector<i32>& ids) {
  constexpr i64 COPY_SIZE = 4;
  if (cached_ids.capacity() < cached_ids.size() + COPY_SIZE) {
    cached_ids.reserve(2 * cached_ids.size() + COPY_SIZE);
  }
  i64 end = len(ids);
  i64 final_size = end;
  for (const i64 index : cache_indices) {
    prefetch(cached_ids.data() + cached_offsets[index]);
    final_size += cached_offsets[index + 1] - cached_offsets[index];
  }
  ids.resize(final_size + COPY_SIZE);
  for (const i64 index : cache_indices) {
    const i64 first = cached_offsets[index];
    const i64 count = cached_offsets[index + 1] - first;
    for (i64 i = 0; i < count; i += COPY_SIZE) {
      std::memcpy(&ids[end + i], &cached_ids[first + i], COPY_SIZE * sizeof(i32));
    }
    end += count;
  }
  ids.resize(final_size);
}

// Appends the ids of a word, which `has_space` before it or not.
void BpeEncoder::encode_word(Text word, bool has_space, vector<i32>& ids) {
  if (word == "\n") {
    ids.push_back(i32(model.tokens.size()));
    return;
  }
  Text rest = word;
  while (!rest.empty()) {
    const Text pre_token = rest.substr(0, model.pre_tokenizer.measure_first(rest, has_space));
    rest.remove_prefix(pre_token.size());
    // Most new words are a cached word with punctuation after it.
    const bool may_be_cached = has_space && !rest.empty();
    const i64 cache_index = may_be_cached ? cached_words.find(pre_token) : NONE;
    if (cache_index != NONE) {
      append_cached(cache_index, ids);
    } else {
      split_into_symbols(pre_token, has_space);
      merge_symbols(ids);
    }
    has_space = false;
  }
}

// Fills `symbols` with the tokens that merging starts from.
inline void BpeEncoder::split_into_symbols(Text pre_token, bool has_space) {
  symbols.clear();
  const auto append = [&](i32 token) {
    const auto index = i32(len(symbols));
    symbols.push_back({.token = token, .previous = index - 1, .next = index + 1});
  };
  if (has_space) {
    append(model.byte_ids[' ']);
  }
  while (!pre_token.empty()) {
    const auto [code, size] = decode_first(pre_token);
    if (code < len(model.character_ids) && model.character_ids[code] != NONE) {
      append(model.character_ids[code]);
    } else {
      for (const char byte : pre_token.substr(0, size)) {
        append(model.byte_ids[u8(byte)]);
      }
    }
    pre_token.remove_prefix(size);
  }
}

// Merges `symbols` until no merge applies, and appends the tokens that remain to `ids`.
//
// Each step takes the merge of the lowest priority number, and the leftmost of equal ones. To find
// it, each symbol has a *key*: the priority of merging it with the next symbol in the high half,
// and its own index in the low half. The keys are the leaves of a tournament tree, in which node n
// holds the minimum of nodes 2n and 2n + 1. So node 1 holds the next merge.
void BpeEncoder::merge_symbols(vector<i32>& ids) {
  constexpr u64 NO_KEY = UINT64_MAX;  // Its high half is NO_MERGE.
  const i64 num_symbols = len(symbols);
  if (num_symbols == 1) {
    ids.push_back(symbols[0].token);
    return;
  }
  // Returns a symbol's key, and sets its `merged_token`.
  const auto look_up_merge = [&](i64 index) {
    Symbol& symbol = symbols[index];
    if (symbol.next == num_symbols) {
      return NO_KEY;
    }
    const auto& merge = model.merges[model.find_slot(symbol.token, symbols[symbol.next].token)];
    symbol.merged_token = merge.result;
    return (u64(merge.priority) << 32) | u64(index);
  };
  const auto set_key = [&](i64 index, u64 key) {
    for (i64 node = num_symbols + index; node > 0; node /= 2) {
      tournament[node] = key;
      key = min(key, tournament[node ^ 1]);  // with its sibling
    }
  };

  tournament.resize(2 * num_symbols);
  for (i64 index = 0; index < num_symbols; ++index) {
    tournament[num_symbols + index] = look_up_merge(index);
  }
  for (i64 node = num_symbols - 1; node > 0; --node) {
    tournament[node] = min(tournament[2 * node], tournament[2 * node + 1]);
  }

  while ((tournament[1] >> 32) != BpeModel::NO_MERGE) {
    const i64 index = u32(tournament[1]);
    Symbol& symbol = symbols[index];
    const i64 absorbed = symbol.next;
    symbol.token = symbol.merged_token;
    symbol.next = symbols[absorbed].next;
    if (symbol.next < num_symbols) {
      symbols[symbol.next].previous = i32(index);
    }
    if (symbol.previous != NONE) {
      set_key(symbol.previous, look_up_merge(symbol.previous));
    }
    set_key(index, look_up_merge(index));
    set_key(absorbed, NO_KEY);
  }
  for (i64 index = 0; index < num_symbols; index = symbols[index].next) {
    ids.push_back(symbols[index].token);
  }
}

}  // namespace NCE_ISA
