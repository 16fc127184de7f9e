"""Where rank 0 reports: metrics.jsonl, TensorBoard and the terminal."""

import io
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from muon_dist.dit.checkpoint import atomic
from muon_dist.dit.errors import InputError

Row = dict[str, float]
LINE_SECONDS = 10  # between progress lines, where there is no terminal for a bar


class Log:
    """Writes as it is called, with no thread, so a full disk is an error here and now."""

    def __init__(self, folder: Path, start: int, steps: int) -> None:
        self.folder, self.steps, self.printed = folder, steps, -math.inf
        self.metrics = folder / "metrics.jsonl"
        self.events = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        self.events.parent.mkdir(exist_ok=True)
        _rewind(self.metrics, start)
        restart = Event(step=start + 1, session_log=SessionLog(status=SessionLog.START))
        self._events([Event(file_version="brain.Event:2"), restart])  # drops later points
        console = Console()
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self.bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self.task = self.bar.add_task("starting", total=steps, completed=start)

    @contextmanager
    def showing(self) -> Iterator[None]:
        if self.bar.disable:
            yield
        else:
            with self.bar:
                yield

    def write(self, rows: list[Row]) -> None:
        finite = [{k: v if math.isfinite(v) else None for k, v in row.items()} for row in rows]
        _append(self.metrics, "".join(json.dumps(row) + "\n" for row in finite).encode())
        self._events([_scalars(row) for row in rows])
        last = rows[-1]
        status = f"loss {last['loss']:.4f}  {last['tokens_per_s']:,.0f} tokens/s"
        self.bar.update(self.task, completed=last["step"], description=status)
        if held_out := "held_out_loss" in last:
            status += f"  held-out loss {last['held_out_loss']:.4f}"
        if held_out or (self.bar.disable and time.monotonic() > self.printed + LINE_SECONDS):
            self.printed = time.monotonic()
            print(f"step {last['step']}/{self.steps}  {status}", flush=True)

    def picture(self, step: int, image: Image.Image) -> None:
        png = io.BytesIO()
        image.save(png, "PNG")
        (self.folder / "pictures").mkdir(exist_ok=True)
        with atomic(self.folder / "pictures" / f"step-{step:08d}.png") as temporary:
            temporary.write_bytes(png.getvalue())
        size = {"width": image.width, "height": image.height}
        shown = Summary.Image(encoded_image_string=png.getvalue(), **size)
        self._events(
            [Event(step=step, summary=Summary(value=[{"tag": "samples", "image": shown}]))]
        )

    def _events(self, events: list[Event]) -> None:
        records = io.BytesIO()
        for event in events:
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        _append(self.events, records.getvalue())


def read_rows(path: Path) -> Iterator[Row]:
    """The lines of a metrics file, but for one that a crash has torn."""
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)


def _rewind(path: Path, step: int) -> None:
    """Drop the steps that are about to be run again."""
    path.touch()
    with atomic(path) as temporary, temporary.open("w") as kept:
        kept.writelines(json.dumps(row) + "\n" for row in read_rows(path) if row["step"] <= step)


def _append(path: Path, data: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _scalars(row: Row) -> Event:
    values = [{"tag": key, "simple_value": value} for key, value in row.items() if key != "step"]
    return Event(step=row["step"], summary=Summary(value=values))
