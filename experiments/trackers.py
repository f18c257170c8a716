"""Copies a run's metrics to TensorBoard and Weights & Biases. docs/trackers.md says what is logged.

Each client runs in a process of its own, where it cannot hold the GIL, read the terminal or delay our exit.
A thread feeds it from the run's history, so a training step only notes how far that has come.
"""

import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from etils import epath
from pydantic import Field

from experiments.tracker_clients import Client, Run, TensorBoard, Values, WandB
from scaling.config import Config, digest
from scaling.files import cache_folder, in_bucket
from scaling.train.history import History

SEND_SECONDS = 1  # between deliveries of new steps
EXIT_SECONDS = 15  # how long the end of a run waits for its trackers; they then finish in the background

type Say = Callable[[str], None]


class Trackers(Config):
    tensorboard: bool = False
    wandb: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None  # the project's name


class Tracked:
    """What a run has reported so far. Its methods may be called from any thread."""

    def __init__(self) -> None:
        self._progress = History(), 0
        self._scores: Values = {}
        self._ended = threading.Event()

    def step(self, history: History) -> None:
        self._progress = history, history.steps  # a history only grows, so these steps can be read later

    def result(self, scores: Values) -> None:
        self._scores = {name: float(score) for name, score in scores.items()}

    def end(self) -> None:
        self._ended.set()

    def news(self) -> Iterator[tuple[dict[str, list[float]], Values]]:
        """The new steps and the scores, now and then until the end. A trunk's steps count as new."""
        sent, ended = 0, False
        while not ended:
            ended = self._ended.wait(SEND_SECONDS)
            history, steps = self._progress
            yield {name: column[sent:steps] for name, column in history.columns.items()}, self._scores
            sent = steps


@contextmanager
def tracking(
    trackers: Trackers, root: epath.Path, name: str, label: str, config: dict[str, Any], say: Say
) -> Iterator[Tracked]:
    """Tracks the run `name` of the study in `root`. `say` may be called from another thread."""
    clients = [TensorBoard] * trackers.tensorboard + [WandB] * bool(trackers.wandb)
    folder = str(root)
    if clients and in_bucket(folder):
        folder = str(cache_folder() / "trackers" / digest(folder))
        _say_once(say, root, "bucket", f"Trackers cannot write to a bucket, so their logs go to {folder}.")
    tracked, run = Tracked(), Run(folder, name, label, config, trackers.wandb)

    def complain(client: type[Client], trouble: str) -> None:
        _say_once(say, root, client.title, f"{client.title} {trouble}. Training goes on.")

    def feed(client: type[Client]) -> None:
        try:
            _feed(client, run, tracked)
        except Exception as error:
            complain(client, f"failed: {str(error).rstrip('.')}")

    feeders = {client: threading.Thread(target=feed, args=[client], daemon=True) for client in clients}
    for feeder in feeders.values():
        feeder.start()
    try:
        yield tracked
    finally:
        tracked.end()
        deadline = time.monotonic() + EXIT_SECONDS
        for client, feeder in feeders.items():
            if (str(root), client.title) not in _said:  # or one that hangs would hold up every run
                feeder.join(deadline - time.monotonic())
                if feeder.is_alive():
                    complain(client, "is slow or hangs, and is left to finish in the background")


_said: dict[tuple[str, str], object] = {}  # by study and topic, since every run would say the same


def _say_once(say: Say, root: epath.Path, topic: str, message: str) -> None:
    if _said.setdefault((str(root), topic), mine := object()) is mine:  # one atomic test and set
        say(message)


def _feed(client: type[Client], run: Run, tracked: Tracked) -> None:
    """Starts the client's process, sends it the run as that goes on, and raises if it fails."""
    if not importlib.util.find_spec(client.package):
        raise RuntimeError(f"{client.package} is not installed (`pip install {client.package}`)")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {client.__module__} as own; own.serve()"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the sweep, which still has steps to send
        )
        assert process.stdin
        with suppress(BrokenPipeError), process:
            pickle.dump((client, run), process.stdin)
            for news in tracked.news():
                pickle.dump(news, process.stdin)
                process.stdin.flush()
        if status := process.wait():
            output.seek(0)
            cause = "it hung" if status == -signal.SIGALRM else f"it ended with status {status}"
            raise RuntimeError(" ".join(output.read().split()) or cause)
