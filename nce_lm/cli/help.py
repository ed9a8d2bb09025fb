"""Help that fits on a screen of 24 lines.

A command with many options *folds* the less usual ones: `--help` gives only their names, and
`--help-all` explains them.
"""

from collections.abc import Callable, Iterable
from textwrap import wrap
from typing import Any

import typer

from nce_lm.cli.conversion import QuickCommand, QuickGroup

_HELP_ALL = "--help-all"
_COMMAND_LINE = "command line"  # The key under which a context keeps its unparsed arguments.

_MAX_UNFOLDED_PARAMETERS = 12  # A command with more than this folds some.
_ALWAYS_FOLDED = """
    --overwrite --init-from --add-words --arch --dim --ngrams --objective --noise --noise-samples
    --subsample --context --reverse --lowercase --min-count --max-vocab --vocab --unk --seed --log-z
    --encoding --errors --no-oov-penalty --device --precision --threads --tensorboard --json --quiet
    --no-memory --plain
"""


def fold_in_help(function: Callable[..., None], flags: Iterable[str]) -> None:
    """Note on a command's function that its help folds those options, as well as the usual ones."""
    vars(function)["folded_flags"] = {*_ALWAYS_FOLDED.split(), *flags}


def command_line_of(context: typer.Context) -> list[str]:
    """Return the arguments of a `ShortHelp` command as they were before parsing."""
    return list(context.meta[_COMMAND_LINE])


class ShortHelp(QuickCommand):
    """A command whose help folds some of its options."""

    def get_help_option_names(self, ctx: Any) -> list[str]:
        return [*super().get_help_option_names(ctx), _HELP_ALL]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_COMMAND_LINE] = list(args)
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the end of the usage line, with the arguments spelt as the list below it does."""
        pieces = ["[OPTIONS]"]
        for parameter in self.params:
            if parameter.param_type_name != "argument":
                continue
            piece = parameter.opts[0].upper()
            if not parameter.required:
                piece = f"[{piece}]"
            if parameter.nargs != 1:
                piece += "..."
            pieces.append(piece)
        return pieces

    def format_options(self, ctx: Any, formatter: Any) -> None:
        flags_to_fold = self._flags_to_fold(ctx)
        rows = []
        folded = []
        for parameter in self.params:
            name = parameter.opts[0]
            if name in flags_to_fold:
                folded.append(name)
            elif parameter.param_type_name == "argument":
                rows.append((name.upper(), getattr(parameter, "help", "")))
            elif row := parameter.get_help_record(ctx):
                rows.append(row)
        with formatter.section("Arguments and options"):
            formatter.write_dl(rows)
        if folded:
            with formatter.section(f"More, which {_HELP_ALL} explains"):
                # The formatter itself would break a name at its hyphens.
                for line in wrap(" ".join(folded), formatter.width - 2, break_on_hyphens=False):
                    formatter.write_text(line)

    def _flags_to_fold(self, ctx: Any) -> set[str]:
        wants_all = _HELP_ALL in ctx.meta.get(_COMMAND_LINE, ())
        if wants_all or len(self.params) <= _MAX_UNFOLDED_PARAMETERS:
            return set()
        return set(vars(self.callback)["folded_flags"])


class ShortGroupHelp(QuickGroup):
    """A group whose help lists its commands, and gives only the names of its options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        long_flags = [max(parameter.opts, key=len) for parameter in self.get_params(ctx)]
        with formatter.section("Options"):
            formatter.write_text(" ".join(long_flags))
