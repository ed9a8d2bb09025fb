"""Trains a language model: from the user's files to a run folder and its report."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nce_lm import units
from nce_lm.arrays import Doubles, Ids, Numbers
from nce_lm.config.schema import Config
from nce_lm.corpus.cache import using_cache
from nce_lm.corpus.encoding import EncodedText, encode_for_scoring, encode_sample
from nce_lm.corpus.preparation import Corpus
from nce_lm.corpus.vocabulary import Vocabulary
from nce_lm.devices.processor import ONE_RANK, explaining_lack_of_memory
from nce_lm.devices.runtime import Runtime, choose_runtime, computing_on, running
from nce_lm.errors import NceLmError, log
from nce_lm.export.packing import sample_for
from nce_lm.export.redaction import repeated_in
from nce_lm.inference.backend import LogZMethod, Network, Parts
from nce_lm.inference.compiled import ARCHITECTURES, Compiled
from nce_lm.inference.evaluation import add_up, measure, unigram_perplexity
from nce_lm.inference.fitting import QUICK_TOKENS, estimate, fit_head
from nce_lm.inference.reference import Reference
from nce_lm.inference.scoring import Engine
from nce_lm.ngrams.counting import count_ngrams, merged
from nce_lm.ngrams.counts import Ngrams
from nce_lm.ngrams.pruning import repeated_in_one_line, with_floors
from nce_lm.ngrams.trie import Trie
from nce_lm.nn.model import LanguageModel
from nce_lm.nn.noise import Statistics
from nce_lm.progress import task
from nce_lm.storage.finding import find_run
from nce_lm.storage.run import BEST, COUNTS, HEAD, LONE, REPORT, SPLITS, Row, Run
from nce_lm.storage.tensors import Arrays
from nce_lm.system import allowed_memory
from nce_lm.training.batches import Position, batches
from nce_lm.training.costs import Speed, batch_tokens
from nce_lm.training.fused import FusedStep, can_fuse
from nce_lm.training.graphs import GraphedStep
from nce_lm.training.job import Job, Training, beginning, preparing
from nce_lm.training.loop import Learner, announce, fit
from nce_lm.training.plan import Plan, make_plan
from nce_lm.training.step import Step, batch_of, counted_of, rate_factor
from nce_lm.workers import cached_property

Pairs = tuple[Numbers, Numbers]

_COUNTS_SHARE = 0.5  # of the memory, at most
_OLD_BYTES = 400_000
_PAIRED_TOKENS = 1 << 24  # any positive noise is correct, so a part of a long corpus will do


def train(job: Job) -> dict[str, Any]:
    """Returns the run's report."""
    with (
        running(job.config.runtime, job.place, training=True) as runtime,
        preparing(job, runtime) as training,
    ):
        if not (run := training.resumed) or not run.report:
            return _train(training)
        with run.reading(REPORT):  # it may have been stopped in its closing evaluation
            texts = _encode(training, run, [x for x in run.splits() if not run.report[x]])
        if not texts:
            return run.report
        return _evaluate(training, run.report, texts, run.path)


def _train(training: Training[Runtime]) -> dict[str, Any]:
    training, plan = _planned(training, origin := _origin_of(training))
    corpus, runtime, parent = training.corpus, training.runtime, training.parent
    vocabulary, ranks, config, new = corpus.vocabulary, runtime.ranks, plan.config, None
    with explaining_lack_of_memory(plan.memory_settings), ExitStack() as stack:
        model = LanguageModel(config.model, vocabulary.unigram(), config.train.seed)
        if parent:
            with parent.reading(BEST):
                model.load_weights(_inherited_weights(parent, vocabulary))
        model.to(runtime.device).use_gamma(config.objective)

        # What needs most memory comes first, so that a failure leaves an earlier run as it was.
        counts = training.resumed.counts if training.resumed else None
        threads = runtime.threads * ranks.local_count  # the other ranks are waiting
        if model.gate and ranks.is_leader and not training.resumed:
            counts = new = count_corpus(corpus, config, threads, parent)
        pairs = ranks.lead(lambda: pairs_for(config, counts, corpus, threads))
        is_new = ranks.is_leader and not training.resumed
        lone = lone_ngrams(corpus, new, threads, parent) if is_new else None
        learner = LanguageLearner(model, corpus, pairs, config, runtime)
        run = stack.enter_context(beginning(training, config))
        ranks.lead(lambda: run.save(COUNTS, new.arrays) if new else None)
        ranks.lead(lambda: run.save(LONE, lone._asdict()) if lone else None)
        new = pairs = None  # their files can go
        learner.counts = counts = run.counts
        parts = Parts(config.model, vocabulary, {}, counts, usage=usage_of(training, origin))

        texts = _encode(training, run, run.splits())
        valid_tokens = len(texts["valid"].ids)
        with run.open_text("valid") as valid:
            share = QUICK_TOKENS / valid_tokens
            sample = encode_sample(valid, share, corpus.tokenizer, vocabulary)
        held_out = f"; {valid_tokens:,} {'held out' if corpus.held_out else 'for validation'}"
        announce(training, run, config, learner, plan.describe_budget(), held_out)
        validate = partial(_validated, parts, model, runtime, config, sample)
        seconds = plan.head_seconds, plan.validation_seconds
        report = fit(training, run, learner, config, validate, plan.validations, *seconds)
        began = time.monotonic()
        with run.reading(BEST):
            model.eval().load_weights(run.tensors(BEST).arrays)
        with task("Fitting ln Z"):
            samples = [corpus.text.ids, *_old_text(origin, corpus)]
            alone = _network_of(parts, model, replace(runtime, ranks=ONE_RANK))
            ranks.lead(lambda: run.save(HEAD, parts.head_file(fit_head(alone, samples, plan.head))))
        report["seconds"] += time.monotonic() - began
        report |= {"repeats": corpus.repeats} | dict.fromkeys([*SPLITS, "calibration"])
        ranks.lead(partial(run.save_report, report))  # so the run is usable before it is evaluated
        return _evaluate(training, report, texts, run.path)


def _planned(training: Training[Runtime], origin: Run | None) -> tuple[Training[Runtime], Plan]:
    """`--precision auto` means the core wherever it serves, even if that takes fp32."""
    job, corpus, parent = training.job, training.corpus, training.parent
    ngrams = counts.ngrams if parent and (counts := parent.counts) else 0

    runtime, exact = training.runtime, replace(training.runtime, dtype=torch.float32)
    config = training.config
    if config.runtime.precision == "auto" and can_fuse(config, exact) > can_fuse(config, runtime):
        runtime = exact
    elapsed = 0 if training.resumed else time.monotonic() - job.started
    shape = len(corpus.text.ids), len(corpus.vocabulary)
    more: dict[str, Any] = {"is_further": bool(job.init_from), "inherited": ngrams}
    more["inherited_tokens"] = max(origin.manifest["corpus_tokens"], 10**6) if origin else 0
    plan = runtime.ranks.lead(lambda: make_plan(config, *shape, runtime, elapsed, **more))
    return replace(training, runtime=runtime), plan


def _network_of(parts: Parts, model: LanguageModel, runtime: Runtime) -> Network:
    """With its weights as they are now."""
    if runtime.suits_core and parts.config.arch in ARCHITECTURES:
        return Compiled(parts._replace(weights=_arrays(model.state_dict())), runtime.threads)
    return Reference(parts, runtime, model)


def _validated(
    parts: Parts, model: LanguageModel, runtime: Runtime, config: Config, text: EncodedText
) -> Row:
    """Quick figures, once the gate has been corrected."""
    figures, gate = estimate(_network_of(parts, model, runtime), config, text)
    model.load_state_dict({x: torch.from_numpy(y) for x, y in gate.items()}, strict=False)
    return figures


def _origin_of(training: Training[Runtime]) -> Run | None:
    """The model that the run started from, if it is still where it was."""
    if training.resumed and (path := training.resumed.manifest["init_from"]):
        with suppress(NceLmError):
            return find_run(Path(path))
    return training.parent


def usage_of(training: Training[Runtime], origin: Run | None) -> Doubles | None:
    """Half as in the new text, and half as before. By the old frequencies alone, a shortlist would
    pass over the new domain's commonest words, and ln Z would come out too low.
    """
    corpus = training.corpus
    if corpus.has_own_vocabulary:
        return None
    before = corpus.vocabulary.unigram()
    if origin and (usage := Parts.of(origin).usage) is not None:
        before = (
            before + usage[origin.vocabulary.known(corpus.vocabulary.places_in(origin.vocabulary))]
        ) / 2
    return np.asarray((corpus.unigram + before / before.sum()) / 2)


def _old_text(origin: Run | None, corpus: Corpus) -> list[Ids]:
    if not (origin and "valid" in origin.splits()):
        return []
    with origin.open_text("valid") as text:
        return [
            encode_sample(text, _OLD_BYTES / text.size, corpus.tokenizer, corpus.vocabulary).ids
        ]


def _inherited_weights(parent: Run, vocabulary: Vocabulary) -> Arrays:
    """A word that is new starts as the `<unk>` that it was to the parent."""
    weights = parent.tensors(BEST).arrays
    if not (added := len(vocabulary) - len(parent.vocabulary)):
        return weights
    log.info(f"Added {added:,} word{'s' * (added > 1)} to the vocabulary of {parent.path}")
    rows = parent.vocabulary.known(vocabulary.places_in(parent.vocabulary))
    tables = {name: x[rows] for name, x in weights.items() if name.endswith("words.weight")}
    return weights | tables | {"log_unigram": np.log(vocabulary.unigram()).astype(np.float32)}


def count_corpus(corpus: Corpus, plan: Config, threads: int, parent: Run | None = None) -> Trie:
    """A model that is trained further keeps its parent's counts too."""
    order, most = plan.model.ngrams, plan.train.counted_tokens
    assert order and most
    ids, vocabulary = corpus.text.ids, corpus.vocabulary
    if most < len(ids):
        log.info(
            f"Counting {most / len(ids):.0%} of the corpus, in stretches from all over it. "
            "A longer --time or a higher train.counted_tokens would count more."
        )
    with using_cache() as folder:
        with task("Counting", 1) as update:
            shape = order, vocabulary.end_id, len(vocabulary)
            counts = count_ngrams(ids, *shape, most, threads, folder, update)
        if parent and (inherited := parent.counts):
            with task("Merging the counts"):
                counts = merged(inherited, counts, parent.vocabulary.places_in(vocabulary), folder)
        if (size := counts.byte_count) > (room := _COUNTS_SHARE * allowed_memory()):
            with task("Pruning"):
                counts = with_floors(counts, room, folder)
            floors = (f"{n}-grams {x}" for n, x in enumerate(counts.floors.tolist()) if x > 1)
            log.warning(
                f"the counts would take {units.size(size)}, over half of the memory, so the rarest "
                f"n-grams are pruned. The lowest counts that are kept: {', '.join(floors)}."
            )
    return counts


def lone_ngrams(corpus: Corpus, counts: Trie | None, threads: int, parent: Run | None) -> Ngrams:
    """Those that `export` could not tell from their counts."""
    vocabulary = corpus.vocabulary
    own = repeated_in_one_line(
        corpus.text.ids, vocabulary.end_id, vocabulary.counts, counts, threads
    )
    if not parent:
        return own
    return Ngrams.joined(
        [repeated_in(parent).renumbered(parent.vocabulary.places_in(vocabulary)), own]
    )


class LanguageLearner(Learner):
    remedy = (
        "Lower train.learning_rate and train.row_learning_rate with --set, or try --precision fp32."
    )

    def __init__(
        self,
        model: LanguageModel,
        corpus: Corpus,
        pairs: Pairs | None,
        plan: Config,
        runtime: Runtime,
        may_use_core: bool = True,
    ) -> None:
        # With another run's vocabulary, the model expects other frequencies than the text has.
        # Batch noise is the text itself. Any other must also push down the words that it lacks.
        unigram = corpus.unigram
        if plan.noise.name != "batch":
            unigram = (corpus.vocabulary.unigram() + unigram) / 2
        self.parameters, self.step_tokens = model.parameter_count(), batch_tokens(plan)
        self.step = Step(model, Statistics(unigram, pairs), plan, runtime)
        self.counts: Trie | None = None  # to be given before the first step
        self._corpus, self._plan, self._runtime = corpus, plan, runtime
        self._position, self._may_fuse = Position(), may_use_core and can_fuse(plan, runtime)
        self.minds_busy_cores = not self._may_fuse
        self._graphed = None
        if plan.runtime.cuda_graphs and (runtime.is_cpu or runtime.ranks.count > 1):
            log.warning("runtime.cuda_graphs is for a job on one GPU, so it has no effect here.")
        elif plan.runtime.cuda_graphs:
            self._graphed = GraphedStep(self.step)

    def learn(self, spent: float) -> Tensor:
        batch, self._position = next(self._batches)
        return (self._fused or self._graphed or self.step)(batch, rate_factor(spent))

    def watch(self) -> Row:
        return {"gamma": self.step.model.gamma.item()}

    def weights(self) -> Arrays:
        return _arrays(self.step.model.state_dict())

    def load_weights(self, weights: Arrays) -> None:
        self.step.model.load_weights(weights)

    def state(self) -> Arrays:
        step = self.step
        assert step.generator
        own = {"position": np.array(self._position), "random": step.generator.get_state().numpy()}
        own |= _arrays({f"memory.{index}": tensor for index, tensor in enumerate(step.state)})
        state = _arrays(step.optimizer_state())
        for rank, arrays in enumerate(self._runtime.ranks.gather(own)):
            state |= {f"rank{rank}.{name}": array for name, array in arrays.items()}
        return state

    def restore(self, state: Arrays, is_same_arithmetic: bool) -> None:
        step, runtime, prefix = self.step, self._runtime, f"rank{self._runtime.ranks.rank}."
        assert step.generator
        for name, tensor in step.optimizer_state().items():
            tensor.copy_(torch.from_numpy(state[name].reshape(tensor.shape)))
        self._position = Position(*state[prefix + "position"].tolist())
        if is_same_arithmetic:
            step.generator.set_state(torch.from_numpy(state[prefix + "random"]))
            while (name := f"{prefix}memory.{len(step.state)}") in state:
                tensor = runtime.tensor(state[name])
                step.state += (tensor.view(torch.bfloat16) if tensor.itemsize == 2 else tensor,)
        else:
            step.generator = runtime.generator(self._plan.train.seed, *self._position)

    @cached_property
    def _fused(self) -> FusedStep | None:
        if self._may_fuse:
            return FusedStep(self.step, self._plan, self._corpus.text.ids, self.counts)
        return None

    @cached_property
    def _batches(self) -> Iterator[tuple[Any, Position]]:
        train, context, ranks = self._plan.train, self._plan.model.context, self._runtime.ranks
        assert train.window and train.sequences
        text, end_id = self._corpus.text, self._corpus.vocabulary.end_id
        shape, share = (train.window, train.sequences // ranks.count), (ranks.rank, ranks.count)
        data = batches(text, end_id, context, *shape, train.seed, share, self._position)
        if self._fused:
            return data
        runtime, counted = self._runtime, counted_of(text.ids, self.counts, self._plan)
        return runtime.prefetched(lambda x: (batch_of(x[0], counted, runtime), x[1]), data)


def pairs_for(plan: Config, counts: Trie | None, corpus: Corpus, threads: int) -> Pairs | None:
    """For bigram noise. They come from the model's counts, if it has any."""
    if plan.noise.name != "bigram":
        return None
    if counts:
        return counts.pairs()
    shape = 2, corpus.vocabulary.end_id, len(corpus.vocabulary)
    with using_cache() as folder:
        return count_ngrams(corpus.text.ids, *shape, _PAIRED_TOKENS, threads, folder).pairs()


def _evaluate(
    training: Training[Runtime], report: dict[str, Any], texts: dict[str, EncodedText], folder: Path
) -> dict[str, Any]:
    """The report with the model's exact figures on those texts. Each is stored as it comes."""
    run = Run(folder)  # afresh, since it has changed
    config, vocabulary = run.config, run.vocabulary
    runtime = choose_runtime(training.config.runtime, training.runtime.ranks)
    engine = Engine.load(run, runtime)
    tokens = sum(len(text.ids) for text in texts.values()) / runtime.ranks.count
    seconds = units.duration(Speed(runtime).evaluation(config, len(vocabulary), tokens))
    log.info(f"The model is ready in {run.path}. Exact evaluation takes about {seconds}.")
    if report["best_step"] != report["steps"]:
        log.info(f"It did best at step {report['best_step']:,} of {report['steps']:,}.")
    for split, text in texts.items():
        with computing_on(runtime.device, None, runtime.dtype):
            figures, calibration = measure(engine, text, SPLITS[split], calibrates=split == "valid")
        report = report | {split: asdict(figures)}
        if calibration:
            report["calibration"] = asdict(calibration)
            with computing_on(runtime.device, None, runtime.dtype):
                report["memorisation"] = engine.memorisation(training.corpus.text.ids, text.ids)
            if figures.perplexity_known > 1.05 * (unigram := unigram_perplexity(text, vocabulary)):
                log.warning(
                    "on known words the model is worse than their frequencies alone "
                    f"({unigram:,.1f}). Lower the learning rates, or check that the held-out text "
                    "is like the corpus."
                )
        report = runtime.ranks.lead(partial(run.save_report, report))
    if run.manifest["init_from"]:
        with computing_on(runtime.device, None, runtime.dtype):
            report["old_valid"] = _on_old_text(_origin_of(training), engine)
        report = runtime.ranks.lead(partial(run.save_report, report))
    return report


def _on_old_text(origin: Run | None, engine: Engine) -> dict[str, Any] | None:
    """What adapting has cost: both models' figures on the first one's held-out text."""
    if not (origin and "valid" in origin.splits()):
        log.info("The old model has no held-out text. To see what was forgotten, `eval` old text.")
        return None
    models = {"before": replace(engine, run=origin, parts=Parts.of(origin)), "after": engine}
    method, figures = LogZMethod("exact", engine.run.config.eval.oov_penalty), {}
    for key, model in models.items():
        with origin.open_text("valid") as text:
            sample = sample_for(model, text)
        with task("Evaluating the old held-out text", len(sample.ids)) as update:
            answers = model.backend.answers(sample, method, origin.config.model.context)
            totals = add_up(model.backend, model.run.vocabulary, sample, answers, None, update)
        figures[key] = asdict(totals)
    return figures


def _encode(training: Training[Runtime], run: Run, splits: list[str]) -> dict[str, EncodedText]:
    texts, workers = {}, training.runtime.threads
    for split in splits:
        with run.open_text(split) as text:
            texts[split] = encode_for_scoring(
                text, SPLITS[split], run.tokenizer, run.vocabulary, workers
            )
    return texts


def _arrays(tensors: dict[str, Tensor]) -> Arrays:
    """numpy has no bf16, so its bits are kept as integers."""
    return {
        name: (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).cpu().numpy()
        for name, tensor in tensors.items()
    }
