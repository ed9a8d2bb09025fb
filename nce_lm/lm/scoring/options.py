"""The choices that a user has about how text is scored."""

from typing import Literal, NamedTuple, get_args

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.base.names import option
from nce_lm.config.schema import Context

# When a record is scored as if the model had not been trained on it. Under "auto" that happens
# wherever the model's counts show that it was. Under "always" the text is known to be its corpus.
LeaveOut = Literal["never", "auto", "always"]


class ScoringOptions(NamedTuple):
    """With the defaults, each line is scored whole and by itself."""

    log_z: str | None = None  # How ln Z is found. None is the model's `default_log_z`.
    oov_penalty: bool = True  # Whether an unknown word pays for its spelling.
    leave_out: LeaveOut = "never"
    bos: bool = True  # If false, each line is a fragment that lacks its start.
    eos: bool = True  # If false, each line is a fragment that lacks its end.
    context: Context = "line"  # Under "stream", all the lines of a record are one history.
    memory: bool = True  # Whether the history cache, and in a stream the document cache, are used.
    # Whether the scores are for a filter. It does without the history cache, which would make a
    # line seem better for repeating its own words.
    is_for_filter: bool = False

    def check(self) -> None:
        """Raise ConfigError if the options contradict each other."""
        if self.context not in get_args(Context):
            choices = suggest_name(self.context, get_args(Context))
            raise ConfigError(f"{option('--context')} cannot be {self.context!r}. {choices}")
        if self.bos and self.eos:
            return
        if self.context == "stream":
            raise ConfigError(
                f"{option('--context', 'stream')} needs whole lines, so it cannot go without their "
                "starts or ends."
            )
        if self.leave_out != "never":
            raise ConfigError(
                f"{option('--leave-out')} takes whole lines, so it needs their starts and ends."
            )
