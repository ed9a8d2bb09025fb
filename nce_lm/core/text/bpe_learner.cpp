#include "text/bpe_learner.h"

#include <numeric>
#include <optional>
#include <string>

namespace NCE_ISA {
namespace {

constexpr Text SPACE_SYMBOL = "▁";

// How often something occurs, and whether that is in more than one line.
struct Occurrences {
  static constexpr i32 SEVERAL_LINES = -2;
  i64 count = 0;
  i32 line = NONE;  // the only line that has it, or SEVERAL_LINES, or NONE before the first

  void add(const Occurrences& other) {
    count += other.count;
    line = line == NONE || line == other.line ? other.line : SEVERAL_LINES;
  }

  // What only one line has counts once, however often that line repeats it.
  i64 effective_count() const { return line == SEVERAL_LINES ? count : min<i64>(count, 1); }
};

// Distinct strings, with the occurrences of each.
struct StringCounts {
  WordTable strings;
  vector<Occurrences> occurrences;

  // Returns the string's index.
  i64 add(Text string, const Occurrences& added) {
    const i64 index = strings.find_or_add(string);
    occurrences.resize(strings.size());
    occurrences[index].add(added);
    return index;
  }
};

StringCounts count_words(In<u8> text) {
  StringCounts words;
  const vector<i32> indices = words.strings.find_or_add_all(text);
  words.occurrences.resize(words.strings.size());
  const i64 line_end = words.strings.find("\n");
  i32 line = 0;
  for (const i32 index : indices) {
    words.occurrences[index].add({1, line});
    if (index == line_end) {
      ++line;
    }
  }
  return words;
}

// The first pre-token of each word starts with SPACE_SYMBOL.
StringCounts count_pre_tokens(const PreTokenizer& pre_tokenizer, const StringCounts& words) {
  constexpr i64 SIGNAL_PERIOD = 1 << 16;
  StringCounts pre_tokens;
  for (i64 index = 0; index < words.strings.size(); ++index) {
    if (index % SIGNAL_PERIOD == SIGNAL_PERIOD - 1) {
      check_signals();
    }
    Text rest = words.strings[index];
    if (rest == "\n") {
      continue;
    }
    Text prefix = SPACE_SYMBOL;
    while (!rest.empty()) {
      const i64 size = pre_tokenizer.measure_first(rest, !prefix.empty());
      pre_tokens.add(std::string(prefix).append(rest.substr(0, size)), words.occurrences[index]);
      rest.remove_prefix(size);
      prefix = {};
    }
  }
  return pre_tokens;
}

struct TokenPair {
  i32 left;
  i32 right;
};

// A pair of tokens that might be merged. Later merges can make its count and its positions stale,
// but they only ever take occurrences away.
struct Candidate {
  i64 count;
  TokenPair pair;
  vector<i32> positions;  // of its left symbols

  // The heap's top has the highest count. Ties go to the pair of the earliest tokens.
  bool operator<(const Candidate& other) const {
    return std::tie(count, other.pair.left, other.pair.right) <
           std::tie(other.count, pair.left, pair.right);
  }
};

// The distinct pre-tokens lie end to end in a doubly linked list of *symbols*, one for each token,
// with a symbol of NONE between them. A merge joins neighbouring symbols in place.
//
// All the occurrences of a pair come into being when the later of its two tokens is created. So a
// pair's positions are listed just once, and are checked again only when it reaches the top of the
// heap of candidates.
class MergeLearner {
 public:
  MergeLearner(const StringCounts& pre_tokens, i64 max_tokens, i64 min_count)
      : min_count(min_count) {
    const StringCounts characters = split_into_characters(pre_tokens);
    const vector<i32> character_tokens = choose_alphabet(characters, max_tokens);
    vector<vector<i32>> positions_by_token(len(tokens));
    for (i32 position = 0; position < len(symbols); ++position) {
      i32& token = symbols[position].token;
      if (token != NONE) {
        token = character_tokens[token];
      }
      if (token != NONE) {
        positions_by_token[token].push_back(position);
      }
    }
    for (const vector<i32>& positions : positions_by_token) {
      add_candidates(positions, NEXT);
    }
  }

  // Makes the commonest pair a token and returns it, unless no pair is common enough.
  std::optional<TokenPair> merge_commonest_pair() {
    while (!heap.empty()) {
      std::pop_heap(heap.begin(), heap.end());
      Candidate top = std::move(heap.back());
      heap.pop_back();

      const i64 stale_count = top.count;
      std::erase_if(top.positions, [&](i32 position) { return !is_pair_at(position, top.pair); });
      top.count = count_occurrences(top.positions);
      const bool has_fallen = top.count < stale_count;
      const bool is_overtaken = !heap.empty() && top < heap[0];
      if (has_fallen && (top.count < min_count || is_overtaken)) {
        push_if_common(std::move(top));
        continue;
      }
      merge(top);
      return top.pair;
    }
    return std::nullopt;
  }

  vector<std::string> tokens;

 private:
  struct Symbol {
    i32 token;  // or NONE for a separator, a rare character, or a symbol that has been absorbed
    i32 previous;
    i32 next;
    // The occurrences of its pre-token.
    i32 count;
    i32 line;
  };
  enum Neighbour : u8 { PREVIOUS, NEXT };

  void append_symbol(i64 token, const Occurrences& occurrences) {
    const auto position = i32(len(symbols));
    symbols.push_back({.token = i32(token),
                       .previous = position - 1,
                       .next = position + 1,
                       .count = i32(occurrences.count),
                       .line = occurrences.line});
  }

  // Fills `symbols`, whose tokens are for now indices into the characters that it returns.
  StringCounts split_into_characters(const StringCounts& pre_tokens) {
    StringCounts characters;
    // This count makes the space the first token.
    characters.add(SPACE_SYMBOL, {INT64_MAX / 2, Occurrences::SEVERAL_LINES});
    append_symbol(NONE, {});
    for (i64 index = 0; index < pre_tokens.strings.size(); ++index) {
      const Occurrences& counted = pre_tokens.occurrences[index];
      const Occurrences effective{counted.effective_count(), counted.line};
      Text rest = pre_tokens.strings[index];
      while (!rest.empty()) {
        const i64 size = decode_first(rest).size;
        append_symbol(characters.add(rest.substr(0, size), effective), effective);
        rest.remove_prefix(size);
      }
      append_symbol(NONE, {});
    }
    return characters;
  }

  // Makes tokens of the commonest characters, but leaves a quarter of the vocabulary for merges.
  // Returns each character's token, or NONE.
  vector<i32> choose_alphabet(const StringCounts& characters, i64 max_tokens) {
    const auto count = [&](i32 index) { return characters.occurrences[index].effective_count(); };
    vector<i32> commonest_first(characters.strings.size());
    std::iota(commonest_first.begin(), commonest_first.end(), 0);
    std::ranges::stable_sort(commonest_first, std::greater(), count);
    vector<i32> character_tokens(characters.strings.size(), NONE);
    for (const i32 index : commonest_first) {
      if (count(index) < min_count || 4 * len(tokens) >= 3 * max_tokens) {
        break;
      }
      character_tokens[index] = i32(len(tokens));
      tokens.emplace_back(characters.strings[index]);
    }
    return character_tokens;
  }

  bool is_pair_at(i32 position, TokenPair pair) const {
    const Symbol& symbol = symbols[position];
    return symbol.token == pair.left && symbols[symbol.next].token == pair.right;
  }

  i64 count_occurrences(In<i32> positions) const {
    Occurrences total;
    for (const i32 position : positions) {
      total.add({symbols[position].count, symbols[position].line});
    }
    return total.effective_count();
  }

  void push_if_common(Candidate&& candidate) {
    if (candidate.count >= min_count) {
      heap.push_back(std::move(candidate));
      std::push_heap(heap.begin(), heap.end());
    }
  }

  // Replaces every occurrence of the pair by a new token, and lists the pairs that this creates.
  void merge(const Candidate& candidate) {
    const auto new_token = i32(len(tokens));
    tokens.push_back(tokens[candidate.pair.left] + tokens[candidate.pair.right]);
    vector<i32> merged_positions;
    for (const i32 position : candidate.positions) {
      // Occurrences can overlap. In "aaa", merging the first "aa" destroys the second.
      if (!is_pair_at(position, candidate.pair)) {
        continue;
      }
      Symbol& symbol = symbols[position];
      Symbol& absorbed = symbols[symbol.next];
      symbol.token = new_token;
      symbol.next = absorbed.next;
      symbols[absorbed.next].previous = position;
      absorbed.token = NONE;
      merged_positions.push_back(position);
    }
    add_candidates(merged_positions, NEXT);
    add_candidates(merged_positions, PREVIOUS);
  }

  // Takes all the positions of one token, and adds a candidate for each pair that it forms with its
  // neighbours on one side.
  void add_candidates(In<i32> positions, Neighbour side) {
    vector<i32> neighbour_tokens;
    positions_by_neighbour.resize(tokens.size());
    for (const i32 position : positions) {
      const Symbol& symbol = symbols[position];
      const i32 neighbour = side == NEXT ? symbol.next : symbol.previous;
      const i32 token = symbols[neighbour].token;
      // A pair of equal tokens is found from both sides, and is listed only from its left symbol.
      if (token == NONE || (side == PREVIOUS && token == symbol.token)) {
        continue;
      }
      if (positions_by_neighbour[token].empty()) {
        neighbour_tokens.push_back(token);
      }
      positions_by_neighbour[token].push_back(min(position, neighbour));
    }
    for (const i32 token : neighbour_tokens) {
      vector<i32>& pair_positions = positions_by_neighbour[token];
      const Symbol& left = symbols[pair_positions[0]];
      push_if_common({.count = count_occurrences(pair_positions),
                      .pair = {left.token, symbols[left.next].token},
                      .positions = pair_positions});
      pair_positions.clear();
    }
  }

  i64 min_count;
  vector<Symbol> symbols;
  vector<Candidate> heap;
  vector<vector<i32>> positions_by_neighbour;  // workspace, which is empty between calls
};

void append_token(const std::string& token, vector<u8>& list) {
  list.insert(list.end(), token.begin(), token.end());
  list.push_back(' ');
}

}  // namespace

std::tuple<vector<u8>, vector<u8>> learn_bpe(const PreTokenizer& pre_tokenizer, In<u8> text,
                                             i64 max_tokens, i64 min_count) {
  constexpr i64 MAX_TEXT_BYTES = 1 << 28;  // so that symbols' positions and counts fit in 32 bits
  constexpr i64 SIGNAL_PERIOD = 16;
  require(len(text) < MAX_TEXT_BYTES && max_tokens > 0 && min_count > 0);
  MergeLearner learner(count_pre_tokens(pre_tokenizer, count_words(text)), max_tokens, min_count);
  vector<u8> merge_list;
  while (len(learner.tokens) < max_tokens) {
    if (len(learner.tokens) % SIGNAL_PERIOD == 0) {
      check_signals();
    }
    const std::optional<TokenPair> pair = learner.merge_commonest_pair();
    if (!pair) {
      break;
    }
    append_token(learner.tokens[pair->left], merge_list);
    append_token(learner.tokens[pair->right], merge_list);
  }
  vector<u8> token_list;
  for (const std::string& token : learner.tokens) {
    append_token(token, token_list);
  }
  return {std::move(token_list), std::move(merge_list)};
}

}  // namespace NCE_ISA
