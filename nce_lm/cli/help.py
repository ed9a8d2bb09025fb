"""Help that fits a screen."""

from textwrap import wrap
from typing import Any

from typer.core import TyperCommand

_ALL = "--help-all"
_MOST_ROWS = 12
# A command with more options than that gives only the names of these.
_FOLDED = """
    --overwrite --init-from --arch --dim --ngrams --objective --noise --noise-samples --subsample
    --context --lowercase --min-count --max-vocab --vocab --unk --seed --log-z --encoding --errors
    --no-oov-penalty --device --precision --threads --tensorboard --json --quiet
"""


class Command(TyperCommand):
    def get_help_option_names(self, ctx: Any) -> list[str]:
        return [*super().get_help_option_names(ctx), _ALL]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_ALL] = _ALL in args
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows, folded = [], []
        folds = len(self.params) > _MOST_ROWS and not ctx.meta.get(_ALL)
        for parameter in self.params:
            name = parameter.opts[0]
            if folds and name in _FOLDED.split():
                folded.append(name)
            elif parameter.param_type_name == "argument":
                rows.append((name.upper(), getattr(parameter, "help", "")))
            elif row := parameter.get_help_record(ctx):
                rows.append(row)
        with formatter.section("Arguments and options"):
            formatter.write_dl(rows)
        if folded:
            with formatter.section(f"More, which {_ALL} explains"):
                # The formatter itself would break a name at its hyphens.
                for line in wrap(" ".join(folded), formatter.width - 2, break_on_hyphens=False):
                    formatter.write_text(line)
