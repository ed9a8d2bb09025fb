// The core as a Python module. `__init__.pyi` has its types.
//
// An array arrives as a span over its memory, with no copy, and a vector leaves as a flat array.
// Whatever holds on to spans keeps their arrays alive. All but the shortest calls release the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <numeric>

#include "bpe.h"
#include "classifier.h"
#include "counting.h"
#include "embeddings.h"
#include "label_learner.h"
#include "memory.h"
#include "scorer.h"
#include "secret_finder.h"
#include "signatures.h"
#include "trainer.h"

namespace nb = nanobind;

namespace nanobind::detail {

template <class T> struct type_caster<std::span<T>> {
  NB_TYPE_CASTER(std::span<T>, const_name("numpy.ndarray"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if constexpr (std::is_same_v<T, const uint8_t>) {
      if (PyBytes_Check(source.ptr())) {
        const bytes text = borrow<bytes>(source);
        value = {static_cast<T*>(text.data()), text.size()};
        return true;
      }
    }
    ndarray<T, c_contig, device::cpu> array;
    if (PyTuple_Check(source.ptr()))
      return PyTuple_Size(source.ptr()) == 0;  // () is an empty array
    if (!try_cast(source, array, false)) return false;
    value = {array.data(), array.size()};
    return reinterpret_cast<uintptr_t>(array.data()) % alignof(T) == 0 || value.empty();
  }
};

template <class T> struct type_caster<std::vector<T>> {
  NB_TYPE_CASTER(std::vector<T>, const_name("numpy.ndarray"))

  template <class Policy>
  static handle from_cpp(Value&& numbers, Policy /*policy*/, cleanup_list* /*cleanup*/) {
    auto* kept = new Value(std::move(numbers));
    kept->reserve(1);
    const capsule owner(kept, [](void* vector) noexcept { delete static_cast<Value*>(vector); });
    return nanobind::cast(ndarray<numpy, T>(kept->data(), {kept->size()}, owner)).release();
  }
};

}  // namespace nanobind::detail

namespace NCE_ISA {

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

namespace {

constexpr nb::call_guard<nb::gil_scoped_release> NO_GIL;

// A field of a Python object, by its name or its place.
template <class T> T as(nb::handle object) {
  T value{};
  require(nb::try_cast(object, value), "an array has the wrong type");
  return value;
}
struct Field {
  nb::object object;
  template <class T> operator T() const { return as<T>(object); }
};
struct Fields {
  nb::handle object;
  template <class Key> Field operator[](Key key) const { return {object[key]}; }
};

Table table_of(nb::handle rows, i64 size, i64 dim) {
  vector<Table::Tier> tiers;
  for (const nb::handle row : rows) {
    const Fields f{row};
    tiers.push_back({f[0], f[1], f[2], f[3], f[4]});
  }
  return {tiers, size, dim};
}

Counted counted_of(nb::handle row) {
  const Fields f{row};
  return {f[0], f[1], f[2], f[3], f[4]};
}

In<u8> bytes_in(nb::handle state) {
  return PyBytes_Check(state.ptr()) ? as<In<u8>>(state) : In<u8>();
}

nb::object step(Stepper& stepper, nb::handle state, i32 word) {
  const auto [log_prob, matched] = stepper.step(bytes_in(state), word);
  return nb::make_tuple(log_prob, nb::bytes(stepper.next.data(), stepper.next.size()), matched);
}

// Decoders call it without end, so only the unusual goes back to Python.
nb::object advance(Stepper& stepper, const Lexicon& lexicon, nb::handle otherwise, nb::handle state,
                   nb::handle word) {
  Text text;
  const i64 id = nb::try_cast(word, text) ? lexicon.id_of(text) : NONE;
  if (id == NONE || !stepper.owns(bytes_in(state))) return otherwise(state, word);
  return step(stepper, state, i32(id));
}

// The total, the tokens, the unknown words, and each token's figure.
nb::tuple score_ids(Scorer& scorer, In<i32> ids) {
  vector<double> each(ids.size());
  {
    const nb::gil_scoped_release released;
    scorer.score(ids, 0, NONE, false, {}, {each, {}, {}, {}, {}});
  }
  return nb::make_tuple(std::accumulate(each.begin(), each.end(), 0.0), len(each),
                        std::ranges::count_if(ids, [](i32 id) { return id < 0; }),
                        nb::bytes(each.data(), 8 * each.size()));
}

void bind_counts(nb::module_& m) {
  nb::class_<Trie>(m, "Trie")
      .def(
          "__init__",
          [](Trie* self, In<i64> sizes, const nb::tuple& arrays, bool is_whole, i64 end_id) {
            vector<In<i64>> columns;
            for (const nb::handle array : arrays) columns.push_back(as<In<i64>>(array));
            new (self) Trie(sizes, columns, is_whole, end_id);
          },
          nb::keep_alive<1, 3>())
      .def("look_up", &Trie::look_up_text, NO_GIL)
      .def("followers", &Trie::followers)
      .def("find", &Trie::find, NO_GIL)
      .def("is_sound", &Trie::is_sound, NO_GIL)
      .def("grade", &grade, NO_GIL)
      .def("grade_singles", &grade_singles, NO_GIL);
  nb::class_<TrieWalk>(m, "TrieWalk")
      .def(nb::init<const Trie&, i64, In<uint16_t>, i64>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 4>())
      .def("next", &TrieWalk::next, NO_GIL);
  nb::class_<TrieBuilder>(m, "TrieBuilder")
      .def(nb::init<i64, i64, bool>())
      .def("add", &TrieBuilder::add, NO_GIL)
      .def("finish", &TrieBuilder::finish, NO_GIL)
      .def("take", &TrieBuilder::take);
  m.def("ngrams_at", &ngrams_at, NO_GIL)
      .def("deal", &deal, NO_GIL)
      .def("combine", &combine, NO_GIL);
  m.def("repeats_within_lines", &repeats_within_lines, NO_GIL);
}

void bind_text(nb::module_& m) {
  nb::class_<WordTable>(m, "WordTable")
      .def(nb::init<>())
      .def("__len__", &WordTable::size)
      .def("byte_count", &WordTable::byte_count)
      .def("intern", &WordTable::intern, NO_GIL)
      .def("words_from", &WordTable::words_from);
  nb::class_<Lexicon>(m, "Lexicon")
      .def(nb::init<In<u8>, In<i32>, i64, In<i32>, In<float>>(), nb::keep_alive<1, 5>(),
           nb::keep_alive<1, 6>(), NO_GIL)
      .def("ids_of", &Lexicon::ids_of, NO_GIL);
  nb::class_<Characters>(m, "Characters")
      .def("__init__", [](Characters* self, const nb::object& classify) {
        new (self) Characters([classify](i64 first, i64 end) {
          const nb::gil_scoped_acquire gil;
          const nb::object block = classify(first, end);
          const auto kinds = as<In<u8>>(block);
          return vector<u8>(kinds.begin(), kinds.end());
        });
      });
  nb::class_<Units>(m, "Units")
      .def(nb::init<const Characters&, i64, i64, bool>(), nb::keep_alive<1, 2>());
  nb::class_<Bpe>(m, "Bpe").def(nb::init<const Units&, In<u8>, In<u8>, In<i32>, bool, bool>(),
                                nb::keep_alive<1, 2>());
  nb::class_<Encoder>(m, "Encoder")
      .def(nb::init<const Bpe&>(), nb::keep_alive<1, 2>())
      .def("__len__", &Encoder::cached_words)
      .def("encode", &Encoder::encode, NO_GIL);
  m.def("learn_bpe", &learn_bpe, NO_GIL).def("doubtful_lines", &doubtful_lines, NO_GIL);
  m.def("repeat_themselves", &repeat_themselves, NO_GIL).def("near_copies", &near_copies, NO_GIL);
  m.def("arpa_rows", &arpa_rows, NO_GIL).def("recall", &recall, NO_GIL);
  m.attr("MEMORY_WINDOW") = MEMORY_WINDOW, m.attr("LONGEST_MEMORY") = LONGEST_MEMORY;
}

void bind_scorer(nb::module_& m) {
  nb::class_<Model>(m, "Model")
      .def(
          "__init__",
          [](Model* self, const nb::kwargs& given) {
            const Fields f{given};
            const nb::object weights = given["weights"];
            const Weight weight = [&](const std::string& name, i64 size) {
              const auto numbers = as<In<float>>(weights[name.c_str()]);
              require(len(numbers) == size);
              return numbers;
            };
            const i64 size = f["size"], dim = f["dim"];
            new (self) Model(weight, table_of(given["input_table"], size, dim),
                             table_of(given["output_table"], size, dim), f["trie"], size, dim,
                             f["layers"], f["span"], f["end_id"], f["unk_id"]);
          },
          nb::keep_alive<1, 2>())
      .def("output_layer", &Model::output_layer, NO_GIL)
      .def(
          "gate_logits",
          [](const Model& self, In<float> hidden, In<i64> matches) {
            const Normaliser normaliser(self, {}, {}, {}, 0, false, false);
            return Scorer(normaliser).gate_logits(hidden, matches);
          },
          NO_GIL);
  const nb::class_<Weights> opaque(m, "Weights");
  nb::class_<Normaliser>(m, "Normaliser")
      .def(nb::init<const Model&, In<float>, In<float>, In<float>, float, bool, bool>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>());
  nb::class_<Scorer>(m, "Scorer")
      .def(nb::init<const Normaliser&>(), nb::keep_alive<1, 2>())
      .def_ro("latest_words", &Scorer::latest_words)
      .def_prop_ro("memory_size", &Scorer::memory_size)
      .def(
          "score",
          [](Scorer& self, In<i32> ids, i64 first, i64 history, bool continues, In<i64> found,
             Out<double> log_probs, Out<float> log_zs, Out<float> reliances, Out<i32> longest,
             Out<float> hidden) {
            self.score(ids, first, history, continues, found,
                       {log_probs, log_zs, reliances, longest, hidden});
          },
          NO_GIL)
      .def("score_ids", &score_ids)
      .def("score_text", [](Scorer& self, const Lexicon& lexicon,
                            In<u8> text) { return score_ids(self, lexicon.ids_of(text)); })
      .def("read", &Scorer::read, NO_GIL)
      .def("distributions", &Scorer::distributions, NO_GIL);
  // The GIL is held, so threads may share one. A state ends with a mark of whose it is.
  nb::class_<Stepper>(m, "Stepper")
      .def(nb::init<const Normaliser&, u64>(), nb::keep_alive<1, 2>())
      .def("start",
           [](const Stepper& self) { return nb::bytes(self.start.data(), self.start.size()); })
      .def("step", &step, nb::arg().none(), nb::arg())
      .def("advance", &advance, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  m.def("log_partition", &log_partition, NO_GIL);
}

void bind_trainers(nb::module_& m) {
  nb::class_<Trainer>(m, "Trainer")
      .def(
          "__init__",
          [](Trainer* self, const nb::kwargs& given) {
            const Fields f{given};
            vector<Parameter> parameters;
            vector<Embedding> tables;
            for (const nb::handle row : given["parameters"]) {
              parameters.push_back({.weight = as<Out<float>>(row[0]),
                                    .mean = as<Out<float>>(row[1]),
                                    .square = as<Out<float>>(row[2])});
            }
            for (const nb::handle row : given["tables"])
              tables.push_back({as<Out<float>>(row[0]), as<Out<float>>(row[1])});
            const TrainerSettings settings{f["dim"],
                                           f["window"],
                                           f["sequences"],
                                           f["samples"],
                                           f["shares"],
                                           Objective(as<u8>(given["objective"])),
                                           f["learns_gamma"],
                                           f["in_bf16"],
                                           f["noise_ratio"],
                                           f["log_z_penalty"],
                                           f["activation_penalty"],
                                           f["least_reliance"],
                                           f["input_dropout"],
                                           f["dropout"],
                                           f["weight_decay"]};
            new (self) Trainer(settings, std::move(parameters), std::move(tables), f["log_unigram"],
                               f["log_q"], f["outputs"], f["cells"], counted_of(given["counts"]));
          },
          nb::keep_alive<1, 2>())
      .def(
          "step",
          [](Trainer& self, In<i32> inputs, In<i32> targets, In<u8> starts, In<i64> places,
             In<i64> noise, i64 seed, i64 steps, double rate, float row_rate, float decay_due) {
            return self.step({inputs, targets, starts, places, noise, seed}, steps, rate, row_rate,
                             decay_due);
          },
          NO_GIL);
  m.def("features_at", [](nb::handle row, In<i64> places, i64 sequences) {
    const Counted counts = counted_of(row);
    const nb::gil_scoped_release released;
    return features_at(counts, places, sequences);
  });
  nb::class_<WordModel>(m, "WordModel")
      .def(
          "__init__",
          [](WordModel* self, const nb::kwargs& given) {
            const Fields f{given};
            const WordModel model{f["dim"],         f["window"],        f["draws"],
                                  f["end_id"],      f["is_cbow"],       f["ratio"],
                                  f["inputs"],      f["contexts"],      f["memos"],
                                  f["input_rates"], f["context_rates"], f["memo_rates"],
                                  f["offsets"],     f["bag_starts"],    f["bag_rows"],
                                  f["memo_of"],     f["periods"],       f["uses_left"]};
            model.check();
            new (self) WordModel(model);
          },
          nb::keep_alive<1, 2>())
      .def("learn", &WordModel::learn, NO_GIL);
  m.def("subsample", &subsample, NO_GIL);
  m.attr("BLOCK_WORDS") = BLOCK_WORDS;
}

void bind_features(nb::module_& m) {
  nb::class_<Texts>(m, "Texts")
      .def(nb::init<In<u8>, In<i64>>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Alphabet>(m, "Alphabet")
      .def(nb::init<In<i32>, In<i32>, In<u8>, In<i64>>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("signatures", &compute_signatures, NO_GIL)
      .def("count_words", &count_words, NO_GIL);
  nb::class_<Dictionary>(m, "Dictionary")
      .def(
          "__init__",
          [](Dictionary* self, const nb::kwargs& given) {
            const Fields f{given};
            const Dictionary::Settings settings{f["num_buckets"], f["min_ngram"], f["max_ngram"],
                                                f["word_ngrams"], f["reference_length"]};
            const nb::object alphabet = given["alphabet"];
            new (self) Dictionary(alphabet.is_none() ? nullptr : as<const Alphabet*>(alphabet),
                                  f["fasttext_words"], f["kept_buckets"], f["keeps_all"], settings);
          },
          nb::keep_alive<1, 2>())
      .def("count", &count_buckets, NO_GIL)
      .def("coverage", &measure_coverage, NO_GIL);
  nb::class_<SignatureIndex>(m, "SignatureIndex")
      .def(nb::init<In<uint16_t>, Out<uint32_t>>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("best_agreements", &SignatureIndex::best_agreements, NO_GIL)
      .def("add", &SignatureIndex::add, NO_GIL);
  nb::class_<SecretFinder>(m, "SecretFinder")
      .def(nb::init<const Alphabet&>(), nb::keep_alive<1, 2>())
      .def("count", &SecretFinder::count, NO_GIL)
      .def("mark", &SecretFinder::mark, NO_GIL);
  m.attr("BUCKETS") = BUCKETS;
  m.attr("COUNT_SHIFT") = COUNT_SHIFT;
  m.attr("SIGNATURE_SIZE") = SIGNATURE_SIZE;
  m.attr("SLOTS_PER_SIGNATURE") = SignatureIndex::SLOTS_PER_SIGNATURE;
}

void bind_classifier(nb::module_& m) {
  nb::class_<ProductTable>(m, "ProductTable")
      .def(nb::init<i64, i64, In<u8>, In<float>, In<u8>, In<float>>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>())
      .def("decompress", &ProductTable::decompress, NO_GIL);
  nb::class_<Classifier>(m, "Classifier")
      .def(
          "__init__",
          [](Classifier* self, const nb::kwargs& given) {
            const Fields f{given};
            const Dictionary& dictionary = *as<const Dictionary*>(given["dictionary"]);
            const auto table = [&]() -> Classifier::InputTable {
              if (nb::isinstance<ProductTable>(given["table"]))
                return *as<const ProductTable*>(given["table"]);
              return table_of(given["table"], dictionary.num_rows, f["dim"]);
            };
            const Classifier::Output output{
                .kind = Classifier::Output::Kind(as<u8>(given["output"])),
                .children = f["children"],
                .competition = f["competition"],
                .knots = f["knots"],
                .knot_logits = f["knot_logits"],
                .full_coverage = f["full_coverage"],
                .counts_symbols = f["counts_symbols"]};
            new (self) Classifier(dictionary, table(), f["dim"], f["vectors"], f["biases"], output);
          },
          nb::keep_alive<1, 2>());
  nb::class_<Predictor>(m, "Predictor")
      .def(nb::init<const Classifier&>(), nb::keep_alive<1, 2>())
      .def("predict", &Predictor::predict, NO_GIL)
      .def("probabilities", &Predictor::probabilities, NO_GIL)
      .def("scores", &Predictor::scores, NO_GIL);
  nb::class_<LabelModel>(m, "LabelModel")
      .def(
          "__init__",
          [](LabelModel* self, const nb::kwargs& given) {
            const Fields f{given};
            new (self) LabelModel{f["dictionary"],
                                  *as<const Texts*>(given["texts"]),
                                  f["labels"],
                                  f["label_edges"],
                                  f["dim"],
                                  f["batch"],
                                  Objective(as<u8>(given["objective"])),
                                  f["are_exclusive"],
                                  f["dropout"],
                                  f["output_rate"],
                                  f["table"],
                                  f["vectors"],
                                  f["biases"],
                                  f["squares"],
                                  f["rates"],
                                  f["log_q"],
                                  f["may_learn_secrets"]};
          },
          nb::keep_alive<1, 2>())
      .def("learn", &LabelModel::learn, NO_GIL);
}

}  // namespace
}  // namespace NCE_ISA

#define NCE_MODULE(name) NB_MODULE(name, m)  // so that the name is expanded first
NCE_MODULE(NCE_MODULE_NAME) {
  nb::set_leak_warnings(false);
  NCE_ISA::bind_counts(m);
  NCE_ISA::bind_text(m);
  NCE_ISA::bind_scorer(m);
  NCE_ISA::bind_trainers(m);
  NCE_ISA::bind_features(m);
  NCE_ISA::bind_classifier(m);
  m.attr("LINE") = NCE_ISA::LINE, m.attr("HAS_FAST_BF16") = NCE_ISA::has_fast_bf16();
}
