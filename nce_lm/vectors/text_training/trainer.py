"""Runs a job that trains text embeddings, with a teacher or from pairs. Read it from the top.

A stopped run goes on from its last checkpoint. That has all that the teacher has read, which is
nearly all of the work, and the table too once its training has begun.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from nce_lm.base import units
from nce_lm.base.arrays import Integers
from nce_lm.base.errors import ConfigError, Interrupted, NceLmError, log
from nce_lm.base.names import option
from nce_lm.base.progress import progress_task
from nce_lm.base.signals import on_stop_signal
from nce_lm.config.descriptions import describe_embeddings
from nce_lm.config.keys import fill_open_settings, with_settings
from nce_lm.config.kinds import TEXT_EMBEDDINGS
from nce_lm.config.schema import Config
from nce_lm.devices.limits import allowed_cores
from nce_lm.devices.runtime import explaining_lack_of_memory
from nce_lm.devices.tuning import tuned_for
from nce_lm.embedding.encoders import SubwordEncoder
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.io.files import describe_sources
from nce_lm.storage.layout import BEST, LAST, STATE, TOKENIZER, VECTORS
from nce_lm.storage.manifest import Report
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter, make_way_for_run
from nce_lm.storage.tensors import Arrays, Tensors, arrays_under, with_prefix
from nce_lm.training.budget import Budget
from nce_lm.training.job import Job
from nce_lm.training.loop import how_to_resume
from nce_lm.training.output_folder import claim_new_folder, claim_output_folder
from nce_lm.training.resuming import open_run_to_resume, resumed_config
from nce_lm.vectors.as_embeddings import as_text_embeddings
from nce_lm.vectors.loading import open_vectors
from nce_lm.vectors.text_training.learner import TableLearner
from nce_lm.vectors.text_training.pairs import MIN_PAIRS, PairTask
from nce_lm.vectors.text_training.sampling import Sample, read_sample
from nce_lm.vectors.text_training.tasks import MIN_RECORDS_TO_HOLD_OUT, Task
from nce_lm.vectors.text_training.word_pieces import learn_word_pieces

_DEFAULT_DIM = 256
_MAX_DIM = 4096

# The sample's limits bound the memory. Without a time limit, a teacher gets a smaller sample, which
# MiniLM reads in about ten minutes on two cores.
_MAX_TAUGHT_TEXTS = 300_000
_MAX_PAIRS = 1_000_000
_MAX_SAMPLE_BYTES = 128 << 20
_MAX_UNTIMED_TAUGHT_BYTES = 16 << 20

_PREPARING_TIME_FRACTION = 0.8  # Of the time that is left once the teacher has been loaded.
_SECONDS_PER_SAVED_NUMBER = 3e-8  # To quantise the finished table, and to write it.


class _Start(NamedTuple):
    """What a run starts from: nothing, a checkpoint of its own, or an earlier model."""

    config: Config
    resumed: RunFolder | None
    earlier: TextEmbeddings | None


def train_embeddings(job: Job) -> Report:
    """Train text embeddings, or resume their training, and return the run's report."""
    threads = job.config.runtime.threads or allowed_cores()
    with ExitStack() as stack, tuned_for(threads), explaining_lack_of_memory(option("--dim")):
        start = _find_start(job, stack)
        if start.resumed and start.resumed.report:  # It has already finished.
            RunWriter(start.resumed).remove_training_states()  # A kill may have left one.
            return start.resumed.report

        make_task = _choose_task(start, stack)
        sample = _read_sample(job, start, threads)
        task = make_task(sample)
        plan = fill_open_settings(
            start.config,
            {
                "model.dim": task.dim,
                "train.epochs": task.default_epochs,
                "train.row_learning_rate": task.default_rate,
            },
        )
        run = start.resumed or _begin_run(job, plan, sample, task, stack)
        unit = "texts" if plan.embeddings.teacher else "pairs"
        log.info(f"Corpus {sample.num_records:,} {unit}; a sample of {sample.size:,} distinct ones")
        log.info(f"Model  {describe_embeddings(plan, len(task.encoder.tokens))}")
        log.info(f"Run    {run.path}")

        session = _Session(job, plan, run, task)
        if start.resumed:
            session.restore_checkpoint()
        report = session.train()
        return RunWriter(run).save_report(report | {"records": sample.num_records})


def _find_start(job: Job, stack: ExitStack) -> _Start:
    _refuse_contradictions(job)
    if claim_output_folder(job, stack):
        run = open_run_to_resume(job)
        return _Start(resumed_config(job, run), run, earlier=None)
    if not job.init_from:
        return _Start(job.config, None, None)
    earlier = as_text_embeddings(open_vectors(job.init_from))
    if job.config.model.dim not in (None, earlier.dim):
        raise ConfigError(
            f"{option('--init-from')} fixes the width at {earlier.dim}. Leave out "
            f"{option('--dim')}.",
            setting="model.dim",
        )
    return _Start(with_settings(job.config, {"model.dim": earlier.dim}), None, earlier)


def _refuse_contradictions(job: Job) -> None:
    settings = job.config.embeddings
    if job.rank_info.world_size > 1:
        raise ConfigError("text embeddings are trained by one process. Run it without torchrun.")
    if settings.teacher and (settings.paired_with or job.init_from):
        other = option("--paired-with" if settings.paired_with else "--init-from")
        raise ConfigError(
            f"{option('--teacher')} makes a new table, and cannot go with {other}. To learn from "
            f"pairs as well, train again with {option('--paired-with')}, and give this run to "
            f"{option('--init-from')}."
        )
    if (job.config.model.dim or 0) > _MAX_DIM:
        raise ConfigError(f"{option('--dim')} can be {_MAX_DIM:,} at most.", setting="model.dim")


def _choose_task(start: _Start, stack: ExitStack) -> Callable[[Sample], Task]:
    """Return what makes the task from the sample. Any teacher is loaded now, before the text."""
    config = start.config
    if not config.embeddings.teacher:
        return lambda sample: _make_pair_task(start, sample)

    from nce_lm.devices.torch_setup import start_torch_runtime
    from nce_lm.vectors.text_training.distilling import TeacherTask
    from nce_lm.vectors.text_training.teacher import Teacher

    runtime = stack.enter_context(start_torch_runtime(config.runtime, training=True))
    with progress_task("Loading the teacher"):
        teacher = Teacher(config.embeddings.teacher, runtime)
    dim = config.model.dim or min(_DEFAULT_DIM, teacher.dim)
    if dim > teacher.dim:
        raise ConfigError(
            f"the teacher's vectors have {teacher.dim} dimensions. Lower {option('--dim')} to "
            "that.",
            setting="model.dim",
        )
    log.info(f"The teacher runs on {runtime.describe()}")
    return lambda sample: TeacherTask(sample, teacher, dim)


def _make_pair_task(start: _Start, sample: Sample) -> Task:
    table = None
    if start.resumed:  # Its checkpoint has the table.
        with start.resumed.reading(TOKENIZER):
            encoder = SubwordEncoder(start.resumed.read_text(TOKENIZER))
    elif start.earlier:
        encoder = start.earlier.encoder
        table = start.earlier.rows()
    else:
        whole_pairs = [first + second for first, second in zip(*sample.columns, strict=True)]
        encoder = learn_word_pieces(whole_pairs)
    config = start.config
    return PairTask(sample, encoder, config.model.dim or _DEFAULT_DIM, config.train.seed, table)


def _read_sample(job: Job, start: _Start, threads: int) -> Sample:
    config = start.config
    has_teacher = bool(config.embeddings.teacher)
    max_records = _MAX_TAUGHT_TEXTS if has_teacher else _MAX_PAIRS
    is_untimed_teacher = has_teacher and not config.train.time
    max_bytes = _MAX_UNTIMED_TAUGHT_BYTES if is_untimed_teacher else _MAX_SAMPLE_BYTES
    sample = read_sample(job.corpus, config, max_records, max_bytes, threads)

    name = describe_sources(job.corpus)
    if has_teacher and sample.size == 0:
        raise NceLmError(f"{name} is empty: it has no text for the teacher to read.")
    if not has_teacher and sample.size < MIN_PAIRS:
        raise NceLmError(
            f"{name} has {sample.size} distinct pairs. Each is contrasted with the others, so at "
            f"least {MIN_PAIRS} are needed, and thousands are better."
        )
    if start.resumed:
        if start.resumed.manifest["corpus"] != sample.checksum():
            raise NceLmError(
                f"cannot resume {start.resumed.path}: the corpus has changed. Put that back, or "
                f"choose a new {option('--out')}."
            )
        RunWriter(start.resumed).restrict(job.made_from)
    return sample


def _begin_run(job: Job, plan: Config, sample: Sample, task: Task, stack: ExitStack) -> RunFolder:
    folder = job.out or claim_new_folder(job, stack)
    run = RunFolder(folder, is_next=make_way_for_run(folder))
    writer = RunWriter(run)
    stack.callback(writer.remove_if_useless)
    manifest = {
        "kind": TEXT_EMBEDDINGS.name,
        "corpus": sample.checksum(),
        "sources": describe_sources(job.corpus),
        "init_from": str(job.init_from) if job.init_from else None,
        "held_out": True,
        "ranks": 1,
    }
    files = {TOKENIZER: task.encoder.definition}
    writer.begin(manifest, plan, files, held_out={}, made_from=job.made_from)
    return run


class _Session:
    """Prepares a task and learns its table, with checkpoints along the way."""

    def __init__(self, job: Job, plan: Config, run: RunFolder, task: Task) -> None:
        self._job = job
        self._plan = plan
        self._run = run
        self._task = task
        self._started = job.started  # For a resumed run, it is moved back by the time used so far.
        self._caught_signals: list[int] = []
        self._last_checkpoint_time = time.monotonic()
        self._num_checkpoints = 0

        self._learner: TableLearner | None = None  # until the task has been prepared
        self._restored_learner: Arrays = {}
        self._steps = 0
        self._spent = 0.0  # The fraction of the table's training that is done.
        self._figure_before: float | None = None  # on the held-out records

    def train(self) -> Report:
        """Do all that is left, save the table, and return the report, which is not yet saved."""
        with on_stop_signal(self._caught_signals.append):
            if not self._restored_learner:
                self._prepare()
            learner = self._make_learner()
            self._learn(learner)
        embeddings = TextEmbeddings.from_floats(self._task.encoder, learner.table).quantised()
        RunWriter(self._run).save(VECTORS, embeddings.table)
        return self._build_report(learner)

    def _prepare(self) -> None:
        deadline = math.inf
        if self._plan.train.time:
            now = time.monotonic()
            seconds_left = self._started + units.parse_duration(self._plan.train.time) - now
            deadline = now + _PREPARING_TIME_FRACTION * seconds_left
        with progress_task("The teacher reads", 1) as update:
            for fraction in self._task.prepare(deadline):
                update(fraction)
                self._save_if_due()

    def _make_learner(self) -> TableLearner:
        task = self._task
        learner = task.make_learner()
        if self._restored_learner:
            with self._run.reading(LAST):
                learner.table[:] = self._restored_learner["table"]
                learner.gradient_squares[:] = self._restored_learner["gradient_squares"]
        elif task.num_held_out:
            self._figure_before = task.measure(learner.table)
        if not task.num_held_out:
            log.warning(
                f"with {task.num_records:,} texts, the table learns little that is particular to "
                "them, and none is held out to measure it. Holding some out needs at least "
                f"{MIN_RECORDS_TO_HOLD_OUT} distinct texts, and a budget that is long enough to "
                "read them."
            )
        self._learner = learner
        return learner

    def _learn(self, learner: TableLearner) -> None:
        task, train = self._task, self._plan.train
        assert train.row_learning_rate
        if task.num_records < 2:  # A text needs another to be contrasted with.
            return
        budget = Budget(self._plan, task.steps_per_epoch, self._started, self._spent)
        budget.end_earlier(_SECONDS_PER_SAVED_NUMBER * learner.table.size)
        batches: list[Integers] = []
        with progress_task("Training", 1, self._spent) as update:
            while self._spent < 1:
                epoch, index = divmod(self._steps, task.steps_per_epoch)
                if index == 0 or not batches:
                    batches = task.list_batches(train.seed, epoch)
                # A step's draws depend only on its number, so no random state is saved.
                random = np.random.default_rng([train.seed, epoch, index + 1])
                rate = train.row_learning_rate * (1 - self._spent)
                loss = task.learn(learner, batches[index], rate, random)
                self._steps += 1
                self._spent = max(self._spent, budget.fraction_spent(self._steps))
                update(self._spent, f"loss {loss:.3f}")
                self._save_if_due()

    def _save_if_due(self) -> None:
        """Save a checkpoint if it is time for one. After a signal, save one and raise an error."""
        interval = units.parse_duration(self._plan.runtime.checkpoint_every)
        if self._caught_signals or time.monotonic() - self._last_checkpoint_time >= interval:
            self._save_checkpoint()
            self._last_checkpoint_time = time.monotonic()
        if self._caught_signals:
            raise Interrupted(self._caught_signals[0], how_to_resume(self._job, self._run))

    def _save_checkpoint(self) -> None:
        self._num_checkpoints += 1
        state = with_prefix("task", self._task.state())
        if self._learner:
            state["learner/table"] = self._learner.table
            state["learner/gradient_squares"] = self._learner.gradient_squares
        facts = {
            "steps": self._steps,
            "spent": self._spent,
            "seconds": time.monotonic() - self._started,
            "figure_before": self._figure_before,
        }
        # Only a finished table can be used, so the file of weights just names the latest state.
        pointer = Tensors({}, {"step": self._num_checkpoints})
        RunWriter(self._run).save_checkpoint(pointer, Tensors(state, facts), is_best=True)

    def restore_checkpoint(self) -> None:
        run = self._run
        # The very first checkpoint may have been killed after it wrote BEST, and before LAST.
        pointer_file = LAST if run.has(LAST) else BEST
        with run.reading(pointer_file):
            self._num_checkpoints = run.tensors(pointer_file).facts["step"]
        state_file = STATE.format(self._num_checkpoints)
        with run.reading(state_file):
            state, facts = run.tensors(state_file)
            self._task.load_state(arrays_under("task", state))
            self._restored_learner = arrays_under("learner", state)
            self._steps = facts["steps"]
            self._spent = facts["spent"]
            self._started -= facts["seconds"]
            self._figure_before = facts["figure_before"]
        log.info(f"Resuming after {units.format_duration(facts['seconds'])} of work")

    def _build_report(self, learner: TableLearner) -> Report:
        task = self._task
        valid = None
        if task.num_held_out:
            measure = "agreement" if self._plan.embeddings.teacher else "precision_at_1"
            valid = {
                "records": task.num_held_out,
                measure: task.measure(learner.table),
                f"{measure}_before": self._figure_before,
            }
        return {
            "format_version": FORMAT_VERSION,
            "kind": TEXT_EMBEDDINGS.name,
            "run": str(self._run.path),
            "vocabulary_size": len(task.encoder.tokens),
            "records_trained": task.num_records - task.num_held_out,
            "steps": self._steps,
            "seconds": time.monotonic() - self._started,
            "config": TEXT_EMBEDDINGS.settings_by_section(self._plan),
            "valid": valid,
        }
