#include "text/word_table.h"

#include "text/pieces.h"

namespace NCE_ISA {
namespace {

// Hashes a word that may have nothing readable after it. A short one is copied to `buffer`.
HashedWord hash_unpadded(Text word, std::array<u8, HashedWord::MIN_READABLE_BYTES>& buffer) {
  if (word.size() >= buffer.size()) {
    return HashedWord({reinterpret_cast<const u8*>(word.data()), word.size()});
  }
  buffer = {};
  std::ranges::copy(word, buffer.begin());
  return HashedWord({buffer.data(), word.size()});
}

}  // namespace

i64 WordTable::find(Text word) const {
  std::array<u8, HashedWord::MIN_READABLE_BYTES> buffer;
  return find(hash_unpadded(word, buffer));
}

inline void WordTable::assign_slot(const HashedWord& word, i64 index) {
  u64 probe = word.hash;
  while (slots[probe & slot_mask].index_plus_one != 0) {
    ++probe;
  }
  slots[probe & slot_mask] = {word.key_head, word.key_tail, u32(index + 1)};
}

void WordTable::reserve(i64 num_words) {
  if (2 * num_words <= len(slots)) {
    return;
  }
  slots = HugePageVector<Slot>(std::bit_ceil(u64(2 * num_words)));
  slot_mask = slots.size() - 1;
  offsets.reserve(slots.size() / 2 + 1);
  // The earliest words tend to be the commonest, so they get the slots that are tried first.
  for (i64 index = 0; index < size(); ++index) {
    assign_slot(HashedWord({&spellings[offsets[index]], (*this)[index].size()}), index);
  }
}

i64 WordTable::add_new(const HashedWord& word) {
  const i64 index = size();
  const i64 end = num_bytes() + word.size + 1;
  require(end <= UINT32_MAX, "its words take over 4 GB");
  reserve(index + 1);
  if (end + HashedWord::MIN_READABLE_BYTES > len(spellings)) {
    constexpr i64 SPARE_BYTES = 1 << 12;  // so that it is seldom resized
    spellings.resize(end + SPARE_BYTES);
  }
  std::memcpy(&spellings[num_bytes()], word.start, word.size);
  spellings[end - 1] = ' ';
  offsets.push_back(u32(end));
  assign_slot(word, index);
  return index;
}

i64 WordTable::add_new(Text word) {
  std::array<u8, HashedWord::MIN_READABLE_BYTES> buffer;
  return add_new(hash_unpadded(word, buffer));
}

i64 WordTable::find_or_add(Text word) {
  const i64 index = find(word);
  return index == NONE ? add_new(word) : index;
}

void WordTable::for_each_batch(In<u8> text,
                               const std::function<void(In<HashedWord>)>& visit) const {
  // Each piece is a separator and the word after it, if there is one.
  const auto flag_starts = [](Bytes /*previous*/, Bytes current) {
    return flag_separators(current);
  };
  for_each_batch_of_pieces(" ", text, flag_starts, [&](Pieces pieces) {
    std::array<HashedWord, 2 * MAX_BATCH_PIECES> words;
    i64 num_words = 0;
    for (i64 i = 0; i < pieces.size(); ++i) {
      const In<u8> piece = pieces[i];
      if (piece[0] == '\n') [[unlikely]] {
        words[num_words] = HashedWord(piece.first(1));
        ++num_words;
      }
      if (len(piece) > 1) [[likely]] {
        words[num_words] = HashedWord(piece.subspan(1));
        prefetch_slot(words[num_words]);
        ++num_words;
      }
    }
    visit({words.data(), size_t(num_words)});
  });
}

vector<i32> WordTable::find_or_add_all(In<u8> text) {
  vector<i32> indices;
  for_each_batch(text, [&](In<HashedWord> words) {
    for (const HashedWord& word : words) {
      const i64 index = find(word);
      indices.push_back(i32(index == NONE ? add_new(word) : index));
    }
  });
  return indices;
}

vector<i32> WordTable::look_up_each(In<Text> words, bool adds_new_words) {
  constexpr i64 PREFETCH_DISTANCE = 16;
  vector<i32> indices(words.size());
  std::array<u8, HashedWord::MIN_READABLE_BYTES> buffer;
  for (i64 i = 0; i < len(words); ++i) {
    prefetch_slot(hash_unpadded(words[min(i + PREFETCH_DISTANCE, len(words) - 1)], buffer));
    indices[i] = i32(adds_new_words ? find_or_add(words[i]) : find(words[i]));
  }
  return indices;
}

vector<u8> WordTable::spellings_from(i64 first_index) const {
  return {spellings.begin() + offsets.at(first_index), spellings.begin() + num_bytes()};
}

}  // namespace NCE_ISA
