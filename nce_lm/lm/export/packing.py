"""`nce-lm export`: the best model that fits into one file of a given size."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, log
from nce_lm.base.progress import progress_task
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import InputConfig
from nce_lm.io.documents import CleanText
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.outputs import OutputFile
from nce_lm.io.whole_files import read_evaluation_text
from nce_lm.lm.backends.base import Backend, Compute
from nce_lm.lm.backends.choosing import make_backend, make_network_backend
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.export.members import exportable_members
from nce_lm.lm.export.redaction import redacted
from nce_lm.lm.fitting.log_z_head import HeadPlan, fit_head, plan_head
from nce_lm.lm.fitting.quick_validation import validate_quickly
from nce_lm.lm.loading import load_single_line_ngrams
from nce_lm.lm.model import LanguageModel, Mixture, ScoringModel
from nce_lm.lm.ngrams.pruning import NgramRanking
from nce_lm.lm.ngrams.trie import Trie
from nce_lm.lm.saving import log_z_head_file, text_files
from nce_lm.lm.scoring.evaluation import evaluate_encoded
from nce_lm.storage.exporting import assemble_export, compress_texts, manifest_and_report
from nce_lm.storage.layout import BEST, COUNTS, LOG_Z_HEAD, REPORT, SINGLE_LINE_NGRAMS, SPLITS
from nce_lm.storage.quantisation import TIER_BITS, dequantise_weights, quantise_weights
from nce_lm.storage.tensors import Arrays, Tensors, estimate_file_size, write_tensors
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_sample

_TEXT_BYTES = 400_000  # of a longer held-out text, a sample is used
_CHECKED_WORK = 5 * 10**9  # bytes of text times words of vocabulary: about a second
# The squared error that each bit saves, as a row goes up to 8, 4 and 2 bits.
_GAINS = np.array([0.0029, 0.053, 0.44])
_VECTOR_STEP = 0.7  # each trial gives the vectors this much of the room that they had before
_SLACK = 1200  # bytes, for the figures and offsets that are known only at the end


class _Choice(NamedTuple):
    weights: Arrays  # packed
    counts: Trie | None
    head: Arrays


class _Packed(NamedTuple):
    model: ScoringModel
    file: Callable[[dict[str, Any]], Tensors]  # given the figures for its report


def export(
    engine: Backend,
    target: OutputFile,
    max_size: int | None = None,
    valid: Sequence[Source] = (),
    reading: InputConfig = InputConfig(),  # noqa: B008
    keep_rare: bool = False,
) -> dict[str, Any]:
    """Returns what `export --json` prints. The model is judged on `valid`, or else on the run's
    held-out text.
    """
    with target.writing() as draft, judging_text(engine.model, valid, reading) as (clean, name):
        model, compute = engine.model, engine.compute
        safe = model if keep_rare else without_rare(model, draft.parent)
        text = sample_for(safe, clean)
        pack = _packed_mixture if isinstance(model, Mixture) else _packed
        packed = pack(safe, compute, text, max_size or math.inf, draft.parent, not keep_rare)
        if (
            isinstance(model, LanguageModel) and model.log_z_head and not (max_size or valid)
        ):  # a check will do
            most = max(_CHECKED_WORK // len(model.vocabulary), _TEXT_BYTES // 20)
        else:
            most = _TEXT_BYTES
        before = evaluate_encoded(engine, sample_for(model, clean, most), name)[0]
        after, calibration = evaluate_encoded(
            make_backend(packed.model, compute),
            sample_for(safe, clean, most),
            name,
            calibrates=pack is _packed,
        )
        engine.refuse_non_finite(after.perplexity)
        figures = {"valid": asdict(after), "test": None}
        figures |= {"calibration": asdict(calibration) if calibration else None}
        write_tensors(draft, packed.file(figures))
        facts = {"ngrams": _ngrams_of(packed.model), "ngrams_before": _ngrams_of(model)}
        facts |= {"bytes": draft.stat().st_size}
    return {"path": str(target.path), **facts, "before": asdict(before), "after": figures["valid"]}


def without_rare(model: ScoringModel, folder: Path) -> ScoringModel:
    with progress_task("Leaving out what only one line has"):
        return redacted(model, folder)


@contextmanager
def judging_text(
    model: ScoringModel, valid: Sequence[Source], reading: InputConfig
) -> Iterator[tuple[CleanText, str]]:
    """With its name."""
    run = model.source
    if not (valid or "valid" in run.splits()):
        raise ConfigError(
            f"{run.path} has no held-out text to judge the new file by. Add --valid, or export "
            "from the run's folder."
        )
    with (
        read_evaluation_text(valid, reading, run.config.text, 1)
        if valid
        else run.open_text("valid")
    ) as clean:
        yield clean, describe_sources(valid) if valid else SPLITS["valid"]


def sample_for(model: ScoringModel, text: CleanText, most_bytes: int = _TEXT_BYTES) -> EncodedText:
    share = min(most_bytes, _TEXT_BYTES) / text.size
    return encode_sample(text, share, model.tokenizer, model.vocabulary)


def _ngrams_of(model: ScoringModel) -> int:
    return sum(x.counts.num_ngrams for x in exportable_members(model) if x.counts)


def _packed(
    model: ScoringModel,
    compute: Compute,
    text: EncodedText,
    size: float,
    folder: Path,
    is_cut: bool,
) -> _Packed:
    assert isinstance(model, LanguageModel)
    packer = _Packer(model, compute, text, folder, is_cut)
    choice = packer.with_new_head(packer.best_within(size))
    return _Packed(packer.model_of(choice), partial(packer.file_of, choice))


def _packed_mixture(
    model: ScoringModel,
    compute: Compute,
    text: EncodedText,
    size: float,
    folder: Path,
    is_cut: bool,
) -> _Packed:
    """Beyond the least that each part needs, they share the bytes by their weights."""
    assert isinstance(model, Mixture)
    run, files, packers = model.source, compress_texts(text_files(model)), []
    for member in exportable_members(model):
        member_ids = member.vocabulary.replace_oov(model.vocabulary.map_ids_to(member.vocabulary))
        own = replace(text, ids=member_ids[model.vocabulary.replace_oov(text.ids)])
        packers.append(_Packer(member, compute, own, folder, is_cut))
    names = [part["file"] for part in run.manifest["parts"]]

    def file_of(parts: list[Tensors], figures: dict[str, Any]) -> Tensors:
        records = compress_texts(manifest_and_report(run, figures), level=0)
        return assemble_export(
            files | records, {x: y.arrays for x, y in zip(names, parts, strict=True)}
        )

    leasts = [packer.file_of(packer.least, {}) for packer in packers]
    room, weight = (
        _room_beyond(estimate_file_size(file_of(leasts, {})) + _SLACK * (len(names) + 1), size),
        1.0,
    )
    chosen: dict[int, _Choice] = {}
    # The smallest goes first, and leaves what it does not need to the others.
    for index in sorted(range(len(names)), key=lambda x: packers[x].size(packers[x].whole)):
        packer, share = (
            packers[index],
            min((model.members[index].weight + 1e-9) / max(weight, 1e-9), 1),
        )
        least = packer.size(packer.least)
        chosen[index] = choice = packer.with_new_head(packer.best_within(least + share * room))
        room, weight = room + least - packer.size(choice), weight - model.members[index].weight
    choices = [(packer, chosen[index]) for index, packer in enumerate(packers)]
    packed = model.with_models([packer.model_of(choice) for packer, choice in choices])
    unmeasured = dict.fromkeys([*SPLITS, "calibration"])
    return _Packed(packed, partial(file_of, [x.file_of(y, unmeasured) for x, y in choices]))


def _room_beyond(least: int, size: float) -> float:
    if size < least:
        smallest = units.format_size_rounded_up(least)
        raise ConfigError(
            f"the smallest file that holds this model's words and network takes {smallest}, and "
            f"would be a poor model. Raise --max-size to at least {smallest}, or train with a "
            "lower --max-vocab or --dim."
        )
    return size - least


class _Packer:
    """Shares a file's bytes out between the vectors and the counts."""

    def __init__(
        self, model: LanguageModel, compute: Compute, text: EncodedText, folder: Path, is_cut: bool
    ) -> None:
        """If it `is_cut`, the model has lost n-grams or words since it was fitted."""
        self._is_cut = is_cut
        self._model, self._compute, self._text, self._folder = model, compute, text, folder
        vocabulary, weights, self.counts = model.vocabulary, model.weights, model.counts
        self._weights = dequantise_weights(weights, vocabulary.unigram())
        self._files = compress_texts(text_files(model))
        self._bytes_per_ngram = 4.0  # as it was at the latest pruning

    @cached_property
    def whole(self) -> _Choice:
        return _Choice(self._vectors(math.inf), self.counts, self._blank)

    @cached_property
    def least(self) -> _Choice:
        return _Choice(self._vectors(0), self._pruned(0), self._blank)

    def best_within(self, size: float) -> _Choice:
        if self.size(self.whole) <= size:
            return self._refitted(self.whole) if self._is_cut else self.whole
        room = _room_beyond(self.size(self.least), size)
        with progress_task("Trying sizes"):
            vectors, counts = self._best_split(room)
            weights = self._vectors(vectors)
            while (excess := self.size(choice := _Choice(weights, counts, self._blank)) - size) > 0:
                if counts and counts.num_ngrams:
                    counts = self._pruned(self._bytes_of(counts) - 1.02 * excess - 200)
                else:
                    weights = self._vectors(vectors := vectors - excess)
        return self._refitted(choice)

    def _refitted(self, choice: _Choice) -> _Choice:
        if not choice.counts:
            return choice
        with progress_task("Fitting the gate"):
            return choice._replace(weights=choice.weights | self._estimate(choice)[1])

    def with_new_head(self, choice: _Choice) -> _Choice:
        """A run's own has seen far more text, and serves while every vector has 8 bits."""
        head = self._model.log_z_head
        is_whole = len(choice.weights["words.weight/8/codes"]) == len(self._importance)
        if not (head and is_whole):
            with progress_task("Fitting ln Z"):
                head = fit_head(self._backend_of(choice), [self._text.ids], self._head_plan)
        return choice._replace(head=head)

    def model_of(self, choice: _Choice) -> LanguageModel:
        return replace(
            self._model, weights=choice.weights, counts=choice.counts, log_z_head=choice.head
        )

    def _backend_of(self, choice: _Choice) -> NetworkBackend:
        return make_network_backend(self.model_of(choice), self._compute)

    def file_of(self, choice: _Choice, figures: dict[str, Any]) -> Tensors:
        # Not compressed, or the size would depend on the random id.
        records = compress_texts(manifest_and_report(self._model.source, figures), level=0)
        counts = choice.counts.arrays if choice.counts else {}
        head = log_z_head_file(self._model, choice.head)
        tensors = {BEST: choice.weights, LOG_Z_HEAD: head, COUNTS: counts}
        return assemble_export(
            self._files | records, tensors | {SINGLE_LINE_NGRAMS: self._lone_in(choice.counts)}
        )

    def _lone_in(self, counts: Trie | None) -> Arrays:
        """While any are in the file, a later export must be able to tell them."""
        if self._is_cut:
            return {}
        lone = load_single_line_ngrams(self._model.source)
        lone = lone.subset(
            (lone.lengths == 1) | (counts.find_ngrams(lone.words)[1] > 0 if counts else False)
        )
        return {name: np.ascontiguousarray(x) for name, x in lone._asdict().items() if x.size}

    def _best_split(self, room: float) -> tuple[float, Trie | None]:
        """The bytes for the vectors, and counts that about fill the rest. The vectors get less and
        less, until the perplexity rises.
        """
        vectors = min(room, self._vector_bytes(0))
        if not self.counts:
            return vectors, None
        best: tuple[float, float, Trie | None] = math.inf, vectors, None
        vectors = min(vectors, _VECTOR_STEP * room)
        while True:
            choice = _Choice(self._vectors(vectors), self._pruned(room - vectors), self._blank)
            perplexity = self._estimate(choice)[0]["valid_perplexity"]
            log.debug(f"{vectors / 1e6:.1f} MB of vectors: {perplexity:.2f}")
            if not perplexity < best[0]:
                break
            best, vectors = (perplexity, vectors, choice.counts), _VECTOR_STEP * vectors
        return best[1], self._pruned(room - best[1])

    def _estimate(self, choice: _Choice) -> tuple[dict[str, float], Arrays]:
        return validate_quickly(self._backend_of(choice), self._model.config, self._text)

    @cached_property
    def _head_plan(self) -> HeadPlan:
        run, head = self._model.source, self._model.log_z_head
        with run.reading(REPORT):
            trained = run.report.get("tokens_trained") or len(self._text.ids)
            trained = max(
                trained, int(self._model.vocabulary.counts.sum())
            )  # if it was trained further
            plan = plan_head(run.config.model.dim or 0, trained)
        return plan._replace(words=len(head["offsets"])) if head else plan

    @cached_property
    def _blank(self) -> Arrays:
        """It stands in for the head until the rest is chosen."""
        model, vocabulary, head = (
            self._model.config.model,
            self._model.vocabulary,
            self._model.log_z_head,
        )
        if head:
            return head
        shape = min(self._head_plan.words, len(vocabulary)), model.dim or 0
        return {"vectors": np.zeros(shape, "f"), "offsets": np.zeros(shape[0], "f")}

    def size(self, choice: _Choice) -> int:
        return estimate_file_size(self.file_of(choice, {})) + _SLACK

    def _vectors(self, room: float) -> Arrays:
        """The weights, with tables that take at most that much more than they would at 0 bits."""
        prices = np.append(0, np.geomspace(1e-4, self._importance[0], 2000))
        price = prices[bisect(prices, -room - 0.5, key=lambda x: -self._vector_bytes(x), hi=2000)]
        return quantise_weights(self._weights, self._tiers(price))

    def _vector_bytes(self, price: float) -> int:
        dim, tables = self._weights["words.weight"].shape[1], 2 - self._model.config.model.tied
        rows = np.diff(self._tiers(price), prepend=0)
        return tables * sum(
            int(n) * (-(-dim * x // 8) + 4) for n, x in zip(rows, TIER_BITS, strict=False)
        )

    def _tiers(self, price: float) -> list[int]:
        """A word gets the bits that save more error in the corpus than they cost."""
        tiers: list[int] = (-self._importance).searchsorted(-price / _GAINS).tolist()
        return tiers

    @cached_property
    def _importance(self) -> Any:
        """Each word's count, with ties broken."""
        counts = self._model.vocabulary.counts
        return counts + np.linspace(1, 0.01, len(counts))

    def _pruned(self, room: float) -> Trie | None:
        """Counts whose n-grams take about that many bytes."""
        if not self.counts:
            return None
        counts = self._ranking.keep_best(room / self._bytes_per_ngram, self._folder)
        if counts.num_ngrams > 1000:
            self._bytes_per_ngram = self._bytes_of(counts) / counts.num_ngrams
        return counts

    def _bytes_of(self, counts: Trie) -> int:
        return counts.num_bytes - self._no_ngrams

    @cached_property
    def _no_ngrams(self) -> int:
        return self._ranking.keep_best(0, self._folder).num_bytes

    @cached_property
    def _ranking(self) -> NgramRanking:
        assert self.counts
        with progress_task("Ranking the n-grams"):
            return NgramRanking(self.counts)
