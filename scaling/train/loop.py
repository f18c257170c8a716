"""Trains one run, from wherever it can start to its result."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from threading import Event

import jax
import numpy as np
from etils import epath

from scaling.data.store import TokenStore
from scaling.files import write_atomically, write_record
from scaling.train.checkpoints import Saver, load_weights, restore
from scaling.train.folder import Result, RunFolder
from scaling.train.history import History
from scaling.train.hosts import from_leader, is_leader
from scaling.train.positions import Positions, by_position
from scaling.train.run import Run
from scaling.train.schedule import learning_rate
from scaling.train.shelves import Shelves
from scaling.train.state import TrainState
from scaling.train.trainer import Trainer, Wish

STEPS_IN_FLIGHT = 3  # metrics are read this late, so that the devices never wait for the host
SLOW_STEP_SECONDS = (
    0.25  # for these one is enough, and more would delay the save after a warning of preemption
)


class Watcher:
    """Hears how a run goes."""

    def say(self, message: str) -> None: ...

    def step(self, history: History) -> None: ...

    def ended(self, result: Result) -> None:
        """Called on the leader once the result is on file, by when the next run may have begun."""


@dataclass(frozen=True)
class Loop:
    """Takes runs of one shape through their steps, while `saver` writes behind it."""

    trainer: Trainer
    store: TokenStore
    root: epath.Path
    saver: Saver
    checkpoint_seconds: float = 600
    stop: Event = field(default_factory=Event)
    """Set on any host, it makes all of them save and raise KeyboardInterrupt."""

    def train(self, run: Run, watcher: Watcher, share_trunk: bool = True) -> Result:
        """A branch is the same loop as a run from scratch. It only starts from a sibling's state."""
        folder, trunk = RunFolder(self.root, run.name(self.store)), run.trunk_name(self.store)
        shelves = Shelves(run, self.root / "trunks" / trunk if share_trunk else folder.checkpoints, folder)
        if is_leader():
            data = {"corpus": self.store.manifest.corpus, "tokenizer": self.store.manifest.tokenizer}
            write_record(folder.config, {"trunk": trunk, **data, **run.model_dump(mode="json")})

        if start := from_leader(partial(shelves.best_start, watcher.say)):
            state, history = restore(self.root / start, self.trainer.abstract_state)
        else:
            state, history = self._first_state(run), History()

        first_step, earlier_seconds = history.steps, history.seconds
        while history.steps < run.steps and not history.broke:
            state, wish = self._advance(run, state, history, watcher)
            if history.steps < run.steps:
                shelves.save(self.saver, state, history)
                if wish == Wish.STOP:
                    raise KeyboardInterrupt

        taken = history.steps - first_step
        result, positions = self._measure(
            run, state, history, (history.seconds - earlier_seconds) / taken if taken else None
        )

        def conclude() -> None:
            write_atomically(folder.metrics, history.as_csv())
            if positions:
                write_record(folder.positions, positions)
            folder.write_result(result)
            shelves.tidy()
            watcher.ended(result)

        if result.status == "done":
            self.saver.save(folder.weights, state.weights | state.frozen, then=conclude)
        else:
            self.saver.wait()
            from_leader(conclude)
        return result

    def _first_state(self, run: Run) -> TrainState:
        state = self.trainer.initialize(run.recipe.seed)
        if run.parent is None:
            return state
        self.saver.wait()  # it may still be writing the parent
        inherited = load_weights(RunFolder(self.root, run.parent).weights, state.weights | state.frozen)
        weights, frozen = ({name: inherited.get(name, new) for name, new in own.items()} for own in state[:2])
        return state._replace(weights=weights, frozen=frozen)

    def _advance(
        self, run: Run, state: TrainState, history: History, watcher: Watcher
    ) -> tuple[TrainState, Wish]:
        """Takes steps and extends `history`, up to the fork, the end, a pause or a non-finite loss."""
        recipe, in_flight, started, agreed = run.recipe, deque(), time.monotonic(), Wish.GO_ON

        def wish() -> Wish:
            due = time.monotonic() - started >= self.checkpoint_seconds
            return Wish.STOP if self.stop.is_set() else Wish.SAVE if due else Wish.GO_ON

        def record_oldest() -> None:
            nonlocal agreed
            rate, measured = in_flight.popleft()
            metrics, strongest = jax.tree.map(np.ndarray.item, jax.device_get(measured))
            agreed = max(agreed, Wish(strongest))
            history.append({"learning_rate": rate} | metrics)
            watcher.step(history)

        first, alone = history.steps, jax.process_count() == 1
        for step in range(first, run.fork if first < run.fork else run.steps):
            examples = step * recipe.rows + self.trainer.own_rows
            batch = recipe.objective.batch(recipe.model, self.store, recipe.seed, examples, state)
            rate = learning_rate(run, step)
            state, *measured = self.trainer.step(state, batch, rate, wish())
            in_flight.append((rate, measured))
            slow = time.monotonic() - started > SLOW_STEP_SECONDS * (step + 1 - first)
            while len(in_flight) > (STEPS_IN_FLIGHT if alone and not slow else 1):
                record_oldest()
            if alone:  # several hosts wait for their wishes to come back, so that all pause at one step
                agreed = max(agreed, wish())
            if history.broke or agreed:
                break
        while in_flight:
            record_oldest()
        history.seconds += time.monotonic() - started
        return state, agreed

    def _measure(
        self, run: Run, state: TrainState, history: History, pace: float | None
    ) -> tuple[Result, Positions]:
        objective, model, trainer = run.recipe.objective, run.recipe.model, self.trainer
        reason, scores, positions = history.divergence(), {}, {}
        if reason is None:
            loss = trainer.evaluate(state, objective.held_out(model, self.store))
            scores, positions = objective.scores(loss, self.store), by_position(loss)
            if not all(map(math.isfinite, scores.values())):
                reason, scores, positions = "the held-out loss was not finite", {}, {}
        tokens = int(sum(history.columns["tokens"]))
        result = Result(
            status="diverged" if reason else "done",
            reason=reason,
            scores=scores,
            steps=history.steps,
            tokens=tokens,
            unique_tokens=min(tokens, objective.tokens_per_epoch(model, self.store)),
            flops=history.steps * run.recipe.flops_per_step,
            seconds=history.seconds,
            seconds_per_step=pace,
            devices=trainer.mesh.size,
            device_kind=trainer.mesh.devices.flat[0].device_kind,
            memory_bytes=trainer.compiled_bytes(),
            layout=trainer.layout._asdict(),
        )
        return result, positions
