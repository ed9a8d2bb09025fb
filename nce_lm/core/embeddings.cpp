#include "embeddings.h"

namespace NCE_ISA {
namespace {

constexpr i64 COLUMNS =
    BLOCK_WORDS + LINE;              // of a band. A vector's lanes may start at the last word
constexpr i64 STRIP = 6;             // rows of a banded product that are taken together
constexpr i64 MEASURED_BLOCKS = 64;  // one in this many has its loss measured

// For writing, since other cores may hold it.
void claim(const float* row, i64 count) {
  for (i64 at = 0; at < count; at += LINE) __builtin_prefetch(row + at, 1);
}

// Row r of a band with that reach is the word so many places before the block's word r. Calls
// `visit` with each strip's top and rows, and the range of the words that they meet.
template <class Visit> void for_each_strip(i64 reach, Visit visit) {
  for (i64 top = 0; top < BLOCK_WORDS + 2 * reach; top += STRIP) {
    const i64 rows = min(STRIP, BLOCK_WORDS + 2 * reach - top);
    visit(top, rows, max<i64>(top - 2 * reach, 0), min(top + rows, BLOCK_WORDS));
  }
}

class Learner : WordModel {
 public:
  Learner(const WordModel& model, float rate) : WordModel(model), rate(rate) {
    for (i64 at = 0; at < len(band); ++at) {
      const i64 distance = std::abs(at - window - COLUMNS);
      // The chance that word2vec's window, whose size is random, would reach that far.
      band[at] = distance ? float(max<i64>(window + 1 - distance, 0)) / float(window) : 0;
    }
    diagonal[COLUMNS] = 1;
  }

  // There are line ends before the words, and two blocks and a window of them after.
  void learn(const i32* block, const i32* drawn, bool measures) {
    words = block, noise = drawn;
    weigh_neighbours(), gather(), find_errors(measures), find_changes(), scatter();
  }
  double loss = 0, measured = 0;

 private:
  i32 target(i64 row) const { return row < around ? words[row - reach] : noise[row - around]; }

  // Fills the band with the weights of the pairs within a line, and adds up each word's.
  void weigh_neighbours() {
    for (i64 row = 0, line = 0; row < BLOCK_WORDS + 2 * window; ++row) {
      const i64 is_end = words[row - window] == end_id;
      lines[row] = float(line + is_end), line += 2 * is_end;  // so an end is in a line of its own
    }
    copy(own_lines.data(), &lines[window], BLOCK_WORDS), fill(pairs.data(), COLUMNS);
    for_each_strip(window, [&](i64 top, i64 rows, i64 first, i64 end) {
      for (i64 at = first; at < end; at += LANES) {
        Floats total = load(&pairs[at]);
        for (i64 row = top; row < top + rows; ++row) {
          const Floats weight = load(&own_lines[at]) == lines[row]
                                    ? load(&band[2 * window + COLUMNS + at - row])
                                    : Floats{};
          store(weights[row] + at, weight), total += weight;
        }
        store(&pairs[at], total);
      }
    });
  }

  void gather() {
    const View to = is_cbow ? vectors : hidden;
    for (i64 row = 0; row < BLOCK_WORDS + 2 * margin; ++row)
      read_word(words[row - margin], to[row]);
    for (i64 row = 0; row < around + draws; ++row)
      copy(targets[row], &contexts[target(row) * width], width);
    if (is_cbow) {
      to_words(hidden, {}, weights, vectors, margin);
      for (i64 row = 0; row < BLOCK_WORDS; ++row) {
        const float share = 1 / max(pairs[row], 1e-9F);
        for (float *at = hidden[row], *end = at + width; at < end; at += LANES)
          store(at, load(at) * share);
        pairs[row] = pairs[row] > 0;
      }
    }
    transpose(columns, hidden, BLOCK_WORDS, dim);
  }

  // Minus the rate times the loss's slope in each score. Meanwhile the next targets are fetched.
  void find_errors(bool measures) {
    Floats losses{};
    for_each_strip(reach, [&](i64 top, i64 rows, i64 first, i64 end) {
      matmul(errors.from(top, first), {}, targets.from(top), columns.from(0, first), rows, dim,
             end - first);
      for (i64 row = top; row < top + rows; ++row) {
        claim(&contexts[words[BLOCK_WORDS - reach + row] * width], width);
        for (i64 at = first; at < end; at += LANES) {
          const Floats weight = is_cbow ? load(&diagonal[COLUMNS + at - row]) * load(&pairs[at])
                                        : load(weights[row] + at);
          const Floats odds = exp(load(errors[row] + at) + offsets[target(row)]);
          store(errors[row] + at, weight * rate / (1 + odds));
          if (measures) losses += weight * log(1 + 1 / odds);
        }
      }
    });
    matmul(errors.from(around), {}, targets.from(around), columns, draws, dim, BLOCK_WORDS);
    for (i64 draw = 0; draw < draws; ++draw) {
      claim(&contexts[noise[draws + draw] * width], width);
      const float share = ratio / float(draws), offset = offsets[noise[draw]], descent = -rate;
      float* row = errors[around + draw];
      for (i64 at = 0; at < BLOCK_WORDS; at += LANES) {
        const Floats weight = load(&pairs[at]) * share, odds = exp(load(row + at) + offset);
        store(row + at, weight * descent * odds / (1 + odds));
        if (measures) losses += weight * log(1 + odds);
      }
    }
    for (i64 row = 0; row < BLOCK_WORDS && measures; ++row) measured += pairs[row];
    loss += sum(losses);
  }

  // Meanwhile the next inputs are fetched.
  void find_changes() {
    const View of_noise = errors.from(around);
    for (i64 top = 0; top < BLOCK_WORDS; top += STRIP) {
      for (i64 row = top; row < top + STRIP; ++row) claim_word(words[BLOCK_WORDS + margin + row]);
      matmul(gradients.from(top), {}, of_noise.transposed().from(top), targets.from(around), STRIP,
             draws, width);
    }
    to_words(gradients, gradients, errors, targets, reach);
    matmul(target_changes.from(around), {}, of_noise, hidden, draws, BLOCK_WORDS, width);
    to_neighbours(target_changes, errors, hidden, reach);
    // As in word2vec, each word of the window gets the whole change.
    if (is_cbow) to_neighbours(changes, weights, gradients, window);
  }

  // out = start + the band's transpose · rows
  void to_words(View out, View start, View banded, View rows, i64 distance) const {
    for (i64 top = 0; top < BLOCK_WORDS; top += STRIP) {
      matmul(out.from(top), start.from(top), banded.from(top, top).transposed(), rows.from(top),
             STRIP, STRIP + 2 * distance, width);
    }
  }

  // out = the band · rows
  void to_neighbours(View out, View banded, View rows, i64 distance) const {
    for_each_strip(distance, [&](i64 top, i64 count, i64 first, i64 end) {
      matmul(out.from(top), {}, banded.from(top, first), rows.from(first), count, end - first,
             width);
    });
  }

  void scatter() {
    for (i64 row = 0; row < around + draws; ++row) {
      const i64 word = target(row);
      if (word != end_id || row >= around)
        add(&contexts[word * width], target_changes[row], width, context_rates[word]);
    }
    for (i64 row = 0; row < BLOCK_WORDS + 2 * margin; ++row) {
      const i64 word = words[row - margin], memo = memo_of[word];
      const float* change = is_cbow ? changes[row] : gradients[row];
      if (memo >= 0) {
        add(&memos[2 * memo * width], change, width, memo_rates[memo]),
            add(&memos[(2 * memo + 1) * width], change, width);
      } else if (word != end_id) {
        change_bag(word, change);
      }
    }
  }

  In<i32> bag_of(i64 word) const {
    return bag_rows.first(bag_starts[word + 1]).subspan(bag_starts[word]);
  }

  void read_word(i64 word, float* to) const {
    const i64 memo = memo_of[word];
    if (memo < 0) return read_bag(word, to);
    float* mean = &memos[2 * memo * width];
    if (uses_left[memo] <= 0) {
      uses_left[memo] = periods[memo];
      change_bag(word, mean + width), fill(mean + width, width), read_bag(word, mean);
    }
    --uses_left[memo], copy(to, mean, width);
  }

  void read_bag(i64 word, float* to) const {
    const In<i32> bag = bag_of(word);
    const float share = 1 / float(len(bag));
    for (i64 at = 0; at < width; at += LANES) {
      Floats total{};
      for (const i64 row : bag) total += load(&inputs[row * width + at]);
      store(to + at, total * share);
    }
  }

  // As in fastText, each row of a bag gets the whole change.
  void change_bag(i64 word, const float* change) const {
    for (const i64 row : bag_of(word)) add(&inputs[row * width], change, width, input_rates[row]);
  }

  void claim_word(i64 word) const {
    const i64 memo = memo_of[word];
    if (memo >= 0) claim(&memos[2 * memo * width], 2 * width);
    if (memo >= 0 && uses_left[memo] > 0) return;
    for (const i64 row : bag_of(word)) claim(&inputs[row * width], width);
  }

  const float rate;
  const i32 *words = nullptr, *noise = nullptr;
  // The window is on the targets' side under skip-gram, and on the inputs' under CBOW.
  const i64 width = padded(dim), reach = is_cbow ? 0 : window, margin = window - reach;
  const i64 around = BLOCK_WORDS + 2 * reach, height = BLOCK_WORDS + 2 * window + STRIP + draws;
  Buffer band = Buffer(2 * (window + COLUMNS)), diagonal = Buffer(2 * COLUMNS),
         lines = Buffer(height);
  Buffer own_lines = Buffer(COLUMNS, -1), pairs = Buffer(COLUMNS);
  Matrix vectors{height, width}, changes{height, width}, targets{height, width},
      target_changes{height, width};
  Matrix hidden{BLOCK_WORDS, width}, gradients{BLOCK_WORDS, width}, columns{width, COLUMNS};
  Matrix weights{height, COLUMNS}, errors{height, COLUMNS};
};

}  // namespace

std::tuple<vector<i32>, vector<i32>> subsample(In<i32> corpus, In<i64> spans, i64 seed, i64 end_id,
                                               i64 draws, In<i32> keep, In<double> kept_to,
                                               In<i32> aliases) {
  require_within(spans, 0, len(corpus) + 1);
  require(len(kept_to) == len(aliases) && !aliases.empty() && draws > 0);
  auto random = [state = u64(seed)]() mutable {
    return state = state * 6364136223846793005 + 1442695040888963407;
  };
  vector<i32> words;
  for (i64 span = 0; span + 1 < len(spans); span += 2) {
    const In<i32> text = corpus.subspan(spans[span], max<i64>(spans[span + 1] - spans[span], 0));
    require_within(text, 0, len(keep));
    i64 count = len(words);
    words.resize(count + len(text) + 1);
    for (const i32 word : text) words[count] = word, count += i64(random() >> 34) < keep[word];
    words[count] = i32(end_id), words.resize(count + 1);
  }
  vector<i32> noise(padded(len(words), BLOCK_WORDS) / BLOCK_WORDS * draws);
  for (i32& word : noise) {
    const double point = double(random() >> 12) * 0x1p-52 * double(len(aliases));
    word = point < kept_to[i64(point)] ? i32(point) : aliases[i64(point)];
  }
  return {std::move(words), std::move(noise)};
}

void WordModel::check() const {
  const i64 size = len(offsets), width = padded(dim), rows = len(input_rates), count = len(periods);
  require(std::min({dim, window, draws}) > 0 && end_id >= 0 && end_id < size &&
          len(inputs) == rows * width);
  require(len(contexts) == size * width && len(context_rates) == size && len(memo_of) == size);
  require(len(memos) == 2 * count * width && len(memo_rates) == count && len(uses_left) == count);
  require(len(bag_starts) == size + 1 && std::ranges::is_sorted(bag_starts));
  require_within(bag_starts, 0, len(bag_rows) + 1), require_within(bag_rows, 0, rows),
      require_within(memo_of, NONE, count);
}

std::tuple<double, double> WordModel::learn(In<i32> words, In<i32> noise, float rate) const {
  const i64 blocks = padded(len(words), BLOCK_WORDS) / BLOCK_WORDS, ends = 2 * BLOCK_WORDS + window;
  require(len(noise) == blocks * draws);
  require_within(words, 0, len(offsets)), require_within(noise, 0, len(offsets));
  vector<i32> text(len(words) + 2 * ends, i32(end_id)), drawn(len(noise) + draws);
  std::ranges::copy(words, text.begin() + ends), std::ranges::copy(noise, drawn.begin());
  Learner learner(*this, rate);
  for (i64 block = 0; block < blocks; ++block) {
    learner.learn(&text[ends + block * BLOCK_WORDS], &drawn[block * draws],
                  block % MEASURED_BLOCKS == 0);
  }
  return {learner.loss, learner.measured};
}

}  // namespace NCE_ISA
