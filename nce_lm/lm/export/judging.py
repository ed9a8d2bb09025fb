"""The held-out text that an export is tuned on and judged by."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.config.schema import InputConfig
from nce_lm.io.documents import CleanText
from nce_lm.io.files import Source, describe_sources
from nce_lm.io.whole_files import read_evaluation_text
from nce_lm.lm.model import ScoringModel
from nce_lm.storage.layout import SPLITS
from nce_lm.storage.stored_model import StoredModel
from nce_lm.text.encoded_text import EncodedText
from nce_lm.text.file_encoder import encode_sample

# Of a longer text, only a sample of this size is used, since it is scored many times.
MAX_SAMPLE_BYTES = 400_000


@contextmanager
def open_judging_text(
    stored: StoredModel, valid: Sequence[Source], input_config: InputConfig
) -> Iterator[tuple[CleanText, str]]:
    """Yield the `valid` text, or else the model's own held-out text, with its name for messages."""
    if valid:
        with read_evaluation_text(valid, input_config, stored.config.text) as text:
            yield text, describe_sources(valid)
    elif "valid" in stored.splits():
        with stored.open_text("valid") as text:
            yield text, SPLITS["valid"]
    else:
        raise ConfigError(
            f"{stored.path} has no held-out text to judge the new file by. Add "
            f"{option('--valid')}, or export from the run's folder."
        )


def sample_for(
    model: ScoringModel, text: CleanText, max_bytes: int = MAX_SAMPLE_BYTES
) -> EncodedText:
    """Return at most `max_bytes` of the text, taken from all over it, as that model's token ids."""
    return encode_sample(text, max_bytes / text.size, model.tokenizer, model.vocabulary)
