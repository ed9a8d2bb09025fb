"""`vectors embed`, `search` and `eval`, other libraries' folders, and classifiers on embeddings."""

import gzip
import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from embedding_helpers import TOPICS, topic_lines, topic_words
from helpers import COMMAND, SAMPLE, STORED, labelled, run_cli, write, write_labelled
from safetensors.numpy import load_file, save_file
from scipy.stats import spearmanr

import nce_lm
from nce_lm.classifier.training.lbfgs import minimise
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.pipelines import embedding
from nce_lm.vectors.loading import open_embedder

TEXTS = [*topic_lines(30, seed=2), "Rivera, stoneb! (cloudc)", "plantd  musice\tmusicf"]


@pytest.fixture(params=["text embeddings", "word vectors"])
def run(request, taught_run, vector_run):
    return taught_run if request.param == "text embeddings" else vector_run()


def embed(run, *arguments):
    outcome = run_cli("vectors", "embed", "-m", run, *arguments).succeeded()
    return np.loadtxt(io.StringIO(outcome.out), ndmin=2)


# embed


def test_the_command_and_python_give_the_same_vectors_from_every_format(run, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    monkeypatch.setattr(embedding, "_MAX_BLOCK_NUMBERS", 200)
    expected = nce_lm.load_vectors(run).embed(TEXTS)
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), 1, atol=1e-5)
    in_two_lines = [text.replace(" ", "\n", 1) for text in TEXTS]
    records = "".join(json.dumps({"text": text}) + "\n" for text in in_two_lines)
    pq.write_table(pa.table({"text": TEXTS}), "texts.parquet")
    inputs = [
        [write("\n".join(TEXTS))],
        [write("\r\n".join(TEXTS).encode("utf-16"), "windows.txt")],
        [write(gzip.compress(records.encode()), "texts.jsonl.gz"), "--field", "text"],
        [
            write("id,text\n" + "".join(f'1,"{text}"\n' for text in TEXTS), "t.csv"),
            "--field",
            "text",
        ],
        ["texts.parquet", "--field", "text"],
    ]
    for arguments in inputs:
        np.testing.assert_allclose(embed(run, *arguments), expected, atol=1e-6)


def test_vectors_are_written_as_a_matrix_or_as_json(run):
    corpus = write("\n".join(TEXTS))
    expected = nce_lm.load_vectors(run).embed(TEXTS)
    for _ in range(2):  # An earlier output is replaced.
        run_cli("vectors", "embed", "-m", run, corpus, "--out", "v.npy").succeeded()
    assert np.load("v.npy").dtype == np.float32
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-6)
    lines = run_cli("vectors", "embed", "-m", run, corpus, "--json").succeeded().out.splitlines()
    np.testing.assert_allclose(list(map(json.loads, lines)), expected, atol=1e-6)

    run_cli("vectors", "embed", "-m", run, write("", "none"), "--out", "v.npy").succeeded()
    assert np.load("v.npy").shape == (0, expected.shape[1])
    run_cli("vectors", "embed", "-m", run, corpus, "--out", corpus).refused(2, "is an input")
    mine = write("mine", "mine.npy")
    run_cli("vectors", "embed", "-m", run, corpus, "--out", mine).refused(2, "--overwrite")


def test_an_empty_or_unknown_text_keeps_its_row_and_gets_zeros(run):
    outcome = run_cli("vectors", "embed", "-m", run, write("rivera\n\n東\nstonea\n")).succeeded()
    assert np.loadtxt(io.StringIO(outcome.out)).any(1).tolist() == [True, False, False, True]
    assert "wrote zeros for 2 of the records" in outcome.err
    assert "line 2" in outcome.err


def test_a_texts_vector_does_not_depend_on_the_batch_or_the_thread(run):
    vectors = nce_lm.load_vectors(run)
    texts = topic_lines(50, seed=3) * 200
    expected = np.array([vectors.embed(text) for text in texts[:50]] * 200)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(vectors.embed, [texts, iter(texts), np.array(texts)]):
            np.testing.assert_allclose(result, expected, atol=1e-6)
    copy = pickle.loads(pickle.dumps(vectors))
    np.testing.assert_allclose(copy.embed([texts[0].split()]), expected[:1], atol=1e-6)
    with pytest.raises(TypeError, match="strings"):
        vectors.embed(["rivera", None])


def test_embedding_needs_neither_torch_nor_the_teacher(taught_run):
    program = (
        f"import sys, nce_lm; nce_lm.load_vectors({str(taught_run)!r}).embed('rivera'); "
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_stored_embeddings_give_the_vectors_that_they_gave():
    run = STORED / "embeddings-v7"
    vectors = embed(run, STORED / "corpus.txt")
    np.testing.assert_allclose(vectors[:3], np.loadtxt(run / "expected.txt"), atol=1e-5)


# search


def test_search_finds_what_comparing_every_vector_finds(run, monkeypatch):
    monkeypatch.setattr(embedding, "_MAX_BLOCK_NUMBERS", 500)
    texts = ["", *topic_lines(200, seed=4)]
    queries = ["rivera riverb", "musicc stoned"]
    vectors = nce_lm.load_vectors(run)
    command = "vectors", "search", "-m", run, "--in", write("\n".join(texts)), *queries
    results = run_cli(*command, "--count", 7, "--json").succeeded().out.splitlines()
    for query, result in zip(queries, map(json.loads, results), strict=True):
        cosines = vectors.embed(texts) @ vectors.embed(query)
        assert result["query"] == query
        found = [match["cosine"] for match in result["nearest"]]
        assert found == pytest.approx(sorted(cosines, reverse=True)[:7], abs=1e-5)
        for match in result["nearest"]:
            assert match["text"] == texts[match["line"] - 1]
            assert match["cosine"] == pytest.approx(cosines[match["line"] - 1], abs=1e-5)
    assert len(run_cli(*command[:-1], "--count", 999).succeeded().out.splitlines()) == 200


def test_each_query_on_standard_input_is_answered_as_it_comes(taught_run):
    corpus = write("\n".join(TEXTS))
    command = [*COMMAND, "vectors", "search", "-m", taught_run, "--in", corpus, "-n", "1", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for line in (3, 9):
            process.stdin.write(f"{TEXTS[line - 1]}\n".encode())
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["nearest"][0]["line"] == line
    assert process.returncode == 0


def test_a_search_that_cannot_work_says_why(run):
    search = "vectors", "search", "-m", run, "--in"
    run_cli(*search, write("\n".join(TEXTS)), " ").refused(1, "it is blank")
    run_cli(*search, write("\n\n", "blank.txt"), "rivera").refused(1, "nothing to search")
    run_cli(*search, "-").refused(2, "as arguments")


# eval


def test_pairs_of_sentences_get_spearmans_correlation(run):
    firsts, seconds = topic_lines(40, seed=5), topic_lines(40, seed=6)
    firsts[0] = f'# "{firsts[0]}, 1'
    scores = np.random.default_rng(0).integers(6, size=40)
    rows = [f"{a}\t{b}\t{score}" for a, b, score in zip(firsts, seconds, scores, strict=True)]
    pairs = write("\n".join(["sentence1\tsentence2\tscore", *rows]), "pairs.tsv")
    vectors = nce_lm.load_vectors(run)
    expected = spearmanr(np.vecdot(vectors.embed(firsts), vectors.embed(seconds)), scores).statistic
    result = run_cli("vectors", "eval", "-m", run, pairs, "--json").json()
    assert (result["spearman"], result["items"]) == (pytest.approx(expected), 40)


# Other libraries


def load_with_library(folder, library):
    if library == "model2vec":
        from model2vec import StaticModel

        return StaticModel.from_pretrained(folder)
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, device="cpu")


@pytest.mark.parametrize("library", ["model2vec", "sentence-transformers"])
def test_another_library_embeds_an_export_as_we_do(run, library):
    texts = [*TEXTS, "rivera [CLS] 東 stonea", " ".join(["rivera"] * 600 + ["stonea"] * 900)]
    expected = nce_lm.load_vectors(run).embed(texts)
    run_cli("vectors", "export", "-m", run, "--format", library, "--out", "model").succeeded()
    np.testing.assert_allclose(
        load_with_library("model", library).encode(texts), expected, atol=1e-4
    )
    np.testing.assert_allclose(nce_lm.load_vectors("model").embed(texts), expected, atol=1e-4)
    for file in Path("model").iterdir():
        assert str(run.parent).encode() not in file.read_bytes()


@pytest.mark.parametrize("options", ["--tokenizer words", "--lowercase", "--tokenizer bpe"])
def test_exported_word_vectors_split_real_text_as_we_do(options):
    options = *options.split(), "--min-count", 1, "--dim", 8, "--epochs", 1
    run_cli("vectors", "train", SAMPLE, *options, "--out", "run").succeeded()
    vectors = nce_lm.load_vectors("run")
    vectors.export("model", format="model2vec")
    lines = SAMPLE.read_text().splitlines()
    theirs = load_with_library("model", "model2vec").encode(lines)
    np.testing.assert_allclose(theirs, vectors.embed(lines), atol=1e-4)


def test_a_folder_of_model2vecs_may_share_and_weigh_its_rows(taught_run):
    nce_lm.load_vectors(taught_run).export("model", format="model2vec")
    num_tokens = len(load_file("model/model.safetensors")["embeddings"])
    rng = np.random.default_rng(0)
    tensors = {
        "embeddings": rng.normal(size=(9, 6)).astype(np.float16),
        "mapping": rng.integers(9, size=num_tokens),
        "weights": rng.random(num_tokens),
    }
    save_file(tensors, "model/model.safetensors")
    expected = load_with_library("model", "model2vec").encode(TEXTS)
    np.testing.assert_allclose(embed("model", write("\n".join(TEXTS))), expected, atol=2e-3)


def test_an_export_replaces_only_an_earlier_one(taught_run):
    export = "vectors", "export", "-m", taught_run, "--format", "model2vec"
    run_cli(*export).refused(2, "Name a folder")
    run_cli(*export, "--out", taught_run, "--overwrite").refused(2, "a run's files")
    assert not (taught_run / "model.safetensors").exists()
    run_cli(*export, "--out", "model").succeeded()
    run_cli(*export, "--out", "model").succeeded()
    Path("model/config.json").write_text("mine")
    run_cli(*export, "--out", "model").refused(2, "--overwrite")


@pytest.mark.parametrize("format", ["model2vec", "sentence-transformers", "projector"])
def test_an_old_file_of_an_export_never_lies_beside_a_new_one(format, monkeypatch):
    """A kill may come after any rename, and an old tokenizer would misread a new table."""

    def read_folder():
        return {(file.name, file.read_bytes()) for file in Path("model").glob("[!.]*")}

    def replace_and_look(draft, path):
        real_replace(draft, path)
        states.append(read_folder())

    export = "vectors", "export", "--format", format, "--out", "model"
    run_cli(*export, "-m", STORED / "embeddings-v7").succeeded()
    old = read_folder()
    states = []
    real_replace = Path.replace
    monkeypatch.setattr(Path, "replace", replace_and_look)
    run_cli(*export, "-m", STORED / "vectors-v5").succeeded()
    new = read_folder()
    assert states[-1] == new != old
    assert all(state <= old or state <= new for state in states)


@pytest.mark.parametrize("name", ["scales", "mean", "tokenizer"])
def test_a_stored_table_with_a_damaged_array_is_refused(name):
    """ValueError is what the loaders report as damage."""
    embedder, _ = open_embedder(STORED / "embeddings-v7")
    arrays = embedder.as_arrays()
    arrays[name] = arrays[name][:-9] if name == "tokenizer" else arrays[name][None]
    with pytest.raises(ValueError, match=r"cannot be unpacked|do not fit"):
        TextEmbeddings.from_arrays(arrays)


def test_a_folder_that_is_no_table_or_is_damaged_is_refused(teacher, taught_run):
    corpus = write("rivera")
    run_cli("vectors", "embed", "-m", teacher, corpus).refused(1, "--teacher")
    for name in ("model.safetensors", "tokenizer.json"):
        nce_lm.load_vectors(taught_run).export("model", format="model2vec", overwrite=True)
        Path("model", name).write_bytes(Path("model", name).read_bytes()[:200])
        run_cli("vectors", "embed", "-m", "model", corpus).refused(1, "cannot read the model")


def test_the_tokens_of_text_embeddings_serve_as_words(taught_run):
    vectors = nce_lm.load_vectors(taught_run)
    assert [word[:5] for word, _ in vectors.nearest("rivera", count=3)] == ["river"] * 3
    assert vectors.similarity("Rivera", "rivera") == pytest.approx(1, abs=1e-4)


# Classifiers


def topic_examples(letters, count, seed, several=False):
    """Return texts that are labelled by their topics, and use only the words with those letters."""
    rng = np.random.default_rng(seed)
    examples = []
    for index in range(count):
        labels = [TOPICS[index % 5]]
        if several and rng.random() < 0.5:
            labels.append(TOPICS[(index + 1 + rng.integers(4)) % 5])
        words = [word for label in labels for word in rng.choice(topic_words(label, letters), 3)]
        examples.append((" ".join(words), labels))
    return examples


def train_on(examples, *options, out="classifier"):
    text = write_labelled(examples)
    options = *options, "--set", "classifier.characters=0", "--out", out, "--overwrite", "--json"
    return run_cli("classifier", "train", text, *options).json()


def precision(path, examples):
    predictions = nce_lm.load_classifier(path).predict([text for text, _ in examples])
    pairs = zip(predictions, examples, strict=True)
    return np.mean([best[0][0] in labels for best, (_, labels) in pairs])


@pytest.mark.parametrize(("count", "several"), [(10, False), (40, False), (40, True)])
def test_a_classifier_knows_words_that_only_its_vectors_have_seen(run, count, several):
    examples = topic_examples("abcdef", count, 0, several)
    new_words = topic_examples("ghijkl", 100, 1)
    train_on(examples)
    assert precision("classifier", new_words) < 0.4
    assert train_on(examples, "--init-from", run)["uses_embeddings"]
    assert precision("classifier", new_words) > 0.85

    run_cli("export", "-m", "classifier", "--out", "one.ncelm").succeeded()
    assert precision("one.ncelm", new_words) > 0.85
    train_on(examples, "--init-from", "classifier", out="further")
    assert precision("further", new_words) > 0.85


def test_embeddings_that_say_nothing_of_the_labels_do_no_harm(vector_run):
    examples, new_examples = labelled(300), labelled(200, seed=1)
    train_on(examples, out="plain")
    assert not train_on(examples, "--init-from", vector_run())["uses_embeddings"]
    texts = [text for text, _ in new_examples]
    expected = nce_lm.load_classifier("plain").predict(texts)
    assert nce_lm.load_classifier("classifier").predict(texts) == expected


def test_the_search_finds_the_bottom_of_a_narrow_bowl():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(30, 10)) * np.logspace(0, 1.5, 10)
    targets = rng.normal(size=30)

    def loss_and_gradient(point):
        errors = matrix @ point - targets
        return errors @ errors / 2, matrix.T @ errors

    best = np.linalg.lstsq(matrix, targets)[0]
    found = minimise(loss_and_gradient, np.zeros(10), max_iterations=200)
    assert loss_and_gradient(found)[0] == pytest.approx(loss_and_gradient(best)[0], rel=1e-3)
