"""Event files for TensorBoard."""

import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from nce_lm.storage.layout import EVENTS
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.storage.run_writer import RunWriter


class Board:
    """Appends each row at once, so that no thread or open file outlives a failure."""

    def __init__(self, run: RunFolder) -> None:
        self._writer = RunWriter(run)
        # TensorBoard reads the files in the order of their names.
        self._name = EVENTS.format(f"{len(run.matching(EVENTS)):06d}")
        self._has_begun = False

    def add(self, row: MetricsRow) -> None:
        values = [Summary.Value(tag=key, simple_value=x) for key, x in row.items() if key != "step"]
        step, now = int(row["step"]), time.time()
        events = [Event(wall_time=now, step=step, summary=Summary(value=values))]
        if not self._has_begun:  # which hides any later steps of an attempt that was killed
            start = Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START))
            events[:0] = Event(wall_time=now, file_version="brain.Event:2"), start
        with (
            self._writer.writing("TensorBoard's events"),
            self._writer.open_for_appending(self._name) as file,
        ):
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
        self._has_begun = True
