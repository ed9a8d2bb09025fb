"""`nce-lm interpolate`: checks that models can be mixed, fits their weights, and stores them."""

import math
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError, NceLmError, log, write_error
from nce_lm.base.progress import progress_task
from nce_lm.config.kinds import MIXTURE
from nce_lm.config.schema import Config, TextConfig
from nce_lm.io.atomic import lock_folder, remove_abandoned_drafts
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.permissions import make_folder
from nce_lm.io.snapshots import ensure_unchanged
from nce_lm.io.whole_files import read_evaluation_text
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.choosing import make_mixture_backend, open_compute
from nce_lm.lm.backends.mixture import MixtureBackend
from nce_lm.lm.kenlm_file import is_kenlm_file, load_kenlm
from nce_lm.lm.loading import load_language_model
from nce_lm.lm.model import KenlmModel, LanguageModel, Member, Mixture, joint_vocabulary
from nce_lm.lm.saving import copy_as_one_file
from nce_lm.lm.scoring.evaluation import evaluate_scores
from nce_lm.storage.exported import is_exported
from nce_lm.storage.finding import find_language_model
from nce_lm.storage.layout import MANIFEST, NEXT
from nce_lm.storage.migrations import FORMAT_VERSION
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.run_writer import RunWriter
from nce_lm.storage.stored_model import StoredModel, tokenizer_files
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_evaluation_text
from nce_lm.text.tokenizers import Tokenizer, WhitespaceTokenizer
from nce_lm.text.vocabulary import Vocabulary

_TEXT_BYTES = 400_000  # of a longer text, a sample is used
_MOST_ROUNDS = 1000
_LEAST_GAIN = 1e-9  # nats a token, for another round
_SUBWORD = re.compile(r"^[▁Ġ]|^##\w|\w(@@|</w>)$").search
_SHARED_SUBWORDS = 0.9  # of an n-gram model's tokens, by their frequency


def interpolate(
    paths: Sequence[Path],
    out: Path,
    valid: Sequence[Source],
    weights: Sequence[float] | None,
    config: Config,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the mixture's report."""
    if len(paths) < 2:
        raise ConfigError("a mixture needs two models or more.")
    if not (valid or weights):
        raise ConfigError("give text to fit the weights to as --valid, or give them as --weights.")
    weights = _normalised(weights, len(paths)) if weights else None
    _refuse_losing(out, [*paths, *(x.path for x in valid if x.path)], overwrite)
    runs = {path: _trained(path) for path in paths if not is_kenlm_file(path)}
    with open_compute([*runs.values()], config.runtime) as compute, ExitStack() as stack:
        own = {path: load_language_model(run) for path, run in runs.items()}
        foreign_files = stack.enter_context(ExitStack())  # They are loaded now, and copied later.
        for path in paths:
            if path not in runs:
                foreign_files.enter_context(ensure_unchanged(path, path))
        with progress_task("Loading"):
            members = [own.get(path) or load_kenlm(path, str(path)) for path in paths]
        tokenizer = _common_tokenizer(dict(zip(paths, members, strict=True)))
        joint = joint_vocabulary(members, tokenizer.unk)
        joint = replace(joint, accepts_variants=tokenizer.config.normalise)
        settings = replace(Config(), text=tokenizer.config, eval=config.eval)
        texts, report = {}, dict[str, Any](valid=None, test=None)
        if valid:
            whole = read_evaluation_text(valid, config.input, tokenizer.config, 1)
            texts["valid"] = stack.enter_context(whole).sample(_TEXT_BYTES, 100)
            text = encode_evaluation_text(texts["valid"], describe_sources(valid), tokenizer, joint)
            method = LogZMethod("exact", config.eval.oov_penalty)
            unweighted = [Member(member, 1.0) for member in members]
            mixture = Mixture(RunFolder(out), settings, tokenizer, joint, unweighted)
            with progress_task("Evaluating", len(text.ids)) as update:
                weights, figures = _measured(
                    make_mixture_backend(mixture, compute),
                    text,
                    method,
                    weights,
                    describe_sources(valid),
                    update,
                )
            report |= figures
        assert weights
        parts, copies = _stored_parts(paths, members, weights)
        manifest = {"kind": MIXTURE.name, "folded": joint.num_folded_words, "parts": parts}
        manifest |= {"sources": None, "corpus_tokens": None}
        read = [x for path in paths for x in (runs[path].files() if path in runs else [path])]
        made_from = [*read, *(x.origin for x in valid)]
        try:
            make_folder(out, made_from)
        except OSError as error:
            raise write_error(out, error) from None
        stack.enter_context(lock_folder(out))  # Another process may be writing a mixture there.
        remove_abandoned_drafts(out)
        RunWriter(RunFolder(out)).replace_earlier_run()
        run = RunFolder(out, is_next=True)
        stack.callback(RunWriter(run).remove_if_useless)
        with progress_task("Copying the parts"):
            RunWriter(run).begin(
                manifest, settings, tokenizer_files(tokenizer, joint) | copies, texts, made_from
            )
        foreign_files.close()
        facts = {"format_version": FORMAT_VERSION, "run": str(out), "vocabulary_size": len(joint)}
        return RunWriter(run).save_report(facts | {"weights": weights} | report)


def fit_weights(log_probs: Doubles) -> list[float]:
    """For [parts, tokens], by expectation and maximisation. The likelihood is concave."""
    chances = np.exp(log_probs - log_probs.max(0))
    weights, before = np.full(len(chances), 1 / len(chances)), -math.inf
    for _ in range(_MOST_ROUNDS):
        mixed = weights @ chances
        if (likelihood := np.log(mixed).mean()) < before + _LEAST_GAIN:
            break
        weights, before = weights * (chances / mixed).mean(1), likelihood
    return [float(weight) for weight in weights / weights.sum()]


def _measured(
    unweighted: MixtureBackend,
    text: EncodedText,
    method: LogZMethod,
    weights: list[float] | None,
    name: str,
    update: Callable[[float], object],
) -> tuple[list[float], dict[str, Any]]:
    """The weights, fitted unless they are given, and the figures of the mixture and its parts."""
    stretches = []
    for each in unweighted.score_members(text, method):
        stretches.append(each)
        update(sum(len(each[0].log_probs) for each in stretches))
    weights = weights or fit_weights(np.hstack([[x.log_probs for x in each] for each in stretches]))
    members = [x._replace(weight=y) for x, y in zip(unweighted.model.members, weights, strict=True)]
    backends = [member.backend for member in unweighted.members]
    mixed = MixtureBackend(replace(unweighted.model, members=members), unweighted.compute, backends)
    alone = [evaluate_scores(mixed, text, own, name) for own in zip(*stretches, strict=True)]
    together = evaluate_scores(mixed, text, map(mixed.mix_scores, stretches))
    return weights, {"valid": asdict(together), "perplexities": [x.perplexity for x in alone]}


def _normalised(weights: Sequence[float], count: int) -> list[float]:
    if len(weights) != count:
        raise ConfigError(f"--weights has {len(weights)} for {count} models. Give one for each.")
    if not (min(weights) >= 0 and 0 < (total := sum(weights)) < math.inf):
        raise ConfigError("--weights must be finite numbers, 0 or more, and not all 0.")
    if abs(total - 1) > 0.01:
        log.warning(f"the weights add up to {total:g}, so each is divided by that.")
    return [weight / total for weight in weights]


def _trained(path: Path) -> StoredModel:
    if path.is_file() and not is_exported(path):
        raise NceLmError(
            f"{path} is not a model. Name a run's folder, an exported file, or an ARPA or KenLM "
            "file. Text to fit the weights to goes after --valid."
        )
    if (run := find_language_model(path, "interpolate")).kind is MIXTURE:
        sources = ", ".join(part["source"] for part in run.manifest["parts"])
        raise ConfigError(f"{path} is a mixture itself. Name its parts instead: {sources}.")
    return run


def _common_tokenizer(members: dict[Path, LanguageModel | KenlmModel]) -> Tokenizer:
    """Parts share out the probability of one next token, so all must cut a line alike."""
    own = {path: x.tokenizer for path, x in members.items() if isinstance(x, LanguageModel)}
    rules = {path: (x.config.lowercase, x.config.normalise) for path, x in own.items()}
    first = max(own, key=rules.__getitem__, default=next(iter(members)))
    tokenizer = own.get(first) or WhitespaceTokenizer(TextConfig("whitespace"))
    settings, words = tokenizer.config, members[first].vocabulary
    cases = {member.vocabulary.letter_case: path for path, member in members.items()}
    for path, member in members.items():
        other, theirs = own.get(path), member.vocabulary
        if other and (type(other), other.definition) != (type(tokenizer), tokenizer.definition):
            same = settings.tokenizer if not tokenizer.definition else first / "tokenizer.json"
            cause = f"they cut text into different tokens. Train the second with --tokenizer {same}"
        elif (other.config.reverse if other else False) != settings.reverse:
            cause = "only one reads each line from its end. `nce-lm rescore` can weigh both"
        elif theirs.letter_case == "upper" and "lower" in cases:
            first = cases["lower"]
            cause = "their words are in different letter cases. Make both from text in one case"
        elif (
            settings.lowercase
            and theirs.letter_case != "lower"
            and not (other and other.config.lowercase)
        ):
            cause = "only the first ignores letter case. Use --lowercase for both, or for neither"
        elif not (other or tokenizer.has_word_tokens) and (
            theirs.unigram() @ (theirs.map_ids_to(words) >= 0) < _SHARED_SUBWORDS
        ):
            cause = "the first predicts subwords and the second words. Train one on whole words"
        elif tokenizer.has_word_tokens and _unit_of(words) != _unit_of(theirs):
            cause = f"the first predicts {_unit_of(words)} and the second {_unit_of(theirs)}. "
            cause += "Make both from text that is cut alike"
        else:
            continue
        raise ConfigError(f"{first} and {path} cannot be mixed: {cause}.")
    return tokenizer


def _unit_of(vocabulary: Vocabulary) -> str:
    """An ARPA file does not say what its words are, but each kind of subword has its mark."""
    words, shares = vocabulary.words, vocabulary.unigram()
    if shares @ [bool(_SUBWORD(x)) for x in words] > 0.01 or "<0xE3>" in vocabulary:
        return "subwords"
    is_long = [len(x) > 1 and x[0] != "<" for x in words]
    return "words" if shares @ is_long > 0.01 else "characters"


def _stored_parts(
    paths: Sequence[Path], members: list[LanguageModel | KenlmModel], weights: list[float]
) -> tuple[list[dict[str, Any]], dict[str, Callable[[Path], object]]]:
    """What the manifest says of each, and how its copy is written."""
    parts, files = [], dict[str, Callable[[Path], object]]()
    for number, (path, member, weight) in enumerate(zip(paths, members, weights, strict=True), 1):
        if isinstance(member, LanguageModel):
            name, arch = f"part-{number}.ncelm", str(member.config.model.arch)
            files[name] = partial(copy_as_one_file, member)
        else:
            name, arch = f"part-{number}.kenlm", ""
            files[name] = partial(shutil.copyfile, path)
        parts.append({"file": name, "source": str(path), "arch": arch or None, "weight": weight})
    return parts, files


def _refuse_losing(out: Path, inputs: list[Path], overwrite: bool) -> None:
    """Only an earlier mixture is replaced or, if the user says so, a run."""
    if not out.exists() or (out.is_dir() and {x.name for x in out.iterdir()} <= {NEXT}):
        return
    is_run = (run := RunFolder(out)).has(MANIFEST)
    if not (is_run and (overwrite or run.kind is MIXTURE)):
        way_out = "Name a new folder" + ", or add --overwrite" * is_run
        raise ConfigError(f"--out {out} is there already, and is no mixture. {way_out}.")
    for path in inputs:
        if out.resolve() in (path.resolve(), path.resolve().parent):
            raise ConfigError(f"--out {out} would replace {path}. Name a new folder.")
