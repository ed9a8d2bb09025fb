"""Chooses a panel's axes, so that a run that is far worse or slower does not hide the others."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from nce_lm.base.arrays import Doubles

# An axis is logarithmic if one run is this many times as long as another, or its values as large.
_MAX_LINEAR_RATIO = 8
# The perplexity axis leaves out a run that never comes within this factor of the best run.
_MAX_SHOWN_RATIO = 10
# It also leaves out a run's first points, if they are over this factor above every run's best.
_MAX_START_RATIO = 3
_MAX_LINEAR_PERPLEXITY_RATIO = 4
_MARGIN = 0.05  # as a fraction of an axis
_NOTE_HEIGHT = 0.055  # as a fraction of a panel
_MAX_NOTES = 5
_MAX_PLAIN_PERPLEXITY = 1e6  # A note gives a larger one with an exponent.


def choose_x_scale(axes: Axes, lines: Sequence[Line2D], x_key: str) -> None:
    """Start the horizontal axis at 0, or make it logarithmic if the runs' lengths differ widely."""
    ends = [np.max(line.get_xdata()) for line in lines]
    if 0 < _MAX_LINEAR_RATIO * min(ends) < max(ends):
        axes.set_xscale("log")
        axes.set_xlabel(f"{x_key} (log scale)")
        _tick_logarithmically(axes.xaxis)
    else:
        axes.set_xlim(0, None)
        axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_key == "tokens" else "{x:,g}")


def choose_y_scale(axes: Axes, lines: Sequence[Line2D]) -> None:
    """Make the vertical axis logarithmic, except near 0, if one curve dwarfs another."""
    sizes = [np.abs(_values(line)).max() for line in lines]
    if max(sizes) > _MAX_LINEAR_RATIO * max(min(sizes), 1):
        axes.set_yscale("symlog", linthresh=1)
        axes.autoscale(axis="y")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.set_ylabel("log scale beyond ±1")


def limit_perplexity_axis(axes: Axes, lines: Sequence[Line2D]) -> None:
    """Fit the vertical axis to the runs that are near the best, and name those above it."""
    lowest = min(_values(line).min() for line in lines)
    shown = [line for line in lines if _values(line).min() <= _MAX_SHOWN_RATIO * lowest]
    worst_minimum = max(_values(line).min() for line in shown)
    highest = min(max(_values(line).max() for line in shown), _MAX_START_RATIO * worst_minimum)

    if highest > _MAX_LINEAR_PERPLEXITY_RATIO * lowest > 0:
        axes.set_yscale("log")
        axes.set_ylabel("log scale")
        factor = (highest / lowest) ** _MARGIN
        axes.set_ylim(lowest / factor, highest * factor)
        _tick_logarithmically(axes.yaxis)
    else:
        # If the runs have only one point between them, the axis needs a height all the same.
        margin = _MARGIN * ((highest - lowest) or highest or 1)
        axes.set_ylim(lowest - margin, highest + margin)
    axes.yaxis.set_major_formatter("{x:,g}")
    _name_lines_above(axes, [line for line in lines if line not in shown])


def _name_lines_above(axes: Axes, lines: Sequence[Line2D]) -> None:
    """Write each line's label and best value at the top of the panel, in its colour."""
    notes = []
    for line in lines[:_MAX_NOTES]:
        best = _values(line).min()
        figure = f"{best:,.0f}" if best < _MAX_PLAIN_PERPLEXITY else f"{best:.1e}"
        notes.append((f"↑ {line.get_label()}: {figure}", line.get_color()))
    if len(lines) > _MAX_NOTES:
        notes.append((f"↑ and {len(lines) - _MAX_NOTES} more", "black"))
    for index, (text, colour) in enumerate(notes):
        note = axes.text(
            0.98,
            0.98 - index * _NOTE_HEIGHT,
            text,
            color=colour,
            fontsize="x-small",
            horizontalalignment="right",
            verticalalignment="top",
            transform=axes.transAxes,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1},
        )
        note.set_in_layout(False)  # A long label must not squeeze the panel.


def _tick_logarithmically(axis: Axis) -> None:
    """Label 1, 2 and 5 times each power of ten or, on a long axis, only the powers."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    axis.set_minor_formatter(NullFormatter())


def _values(line: Line2D) -> Doubles:
    return np.asarray(line.get_ydata(), np.float64)
