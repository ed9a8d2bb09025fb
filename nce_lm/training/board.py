"""Writes a run's metrics as an event file for TensorBoard. It needs the `tensorboard` extra."""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from nce_lm.storage.layout import EVENTS
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.run_writer import RunWriter


class TensorBoardWriter:
    """Writes one attempt's events. A run that is resumed gets a further file.

    The file is opened anew for each row, so that no thread or open file outlives a failure.
    """

    def __init__(self, run: RunFolder) -> None:
        self._writer = RunWriter(run)
        # TensorBoard reads the files in the order of their names.
        num_earlier_files = len(run.matching(EVENTS))
        self._file_name = EVENTS.format(f"{num_earlier_files:06d}")
        self._has_begun = False

    def append(self, row: MetricsRow) -> None:
        """Write each figure of the row as a scalar, at the row's step."""
        step = int(row["step"])
        now = time.time()
        events = [] if self._has_begun else _opening_events(step, now)
        scalars = [Summary.Value(tag=key, simple_value=row[key]) for key in row if key != "step"]
        events.append(Event(wall_time=now, step=step, summary=Summary(value=scalars)))
        with (
            self._writer.writing("TensorBoard's events"),
            self._writer.open_for_appending(self._file_name) as file,
        ):
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
        self._has_begun = True


def _opening_events(step: int, now: float) -> list[Event]:
    """Return a file's header, and an event that hides any later steps of a killed attempt."""
    return [
        Event(wall_time=now, file_version="brain.Event:2"),
        Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START)),
    ]
