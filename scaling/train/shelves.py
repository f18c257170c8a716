"""Which training states are kept, and where. docs/formats.md states the rule."""

from collections.abc import Callable

from etils import epath

from scaling.train.checkpoints import Saver, damage, discard, saved_steps
from scaling.train.folder import RunFolder
from scaling.train.history import History
from scaling.train.run import Run
from scaling.train.state import TrainState


class Shelves:
    """A trunk keeps every fork. Between forks, and in a cooldown, the two newest states are kept."""

    def __init__(self, run: Run, trunk: epath.Path, folder: RunFolder) -> None:
        self._run, self._folder = run, folder
        self._forks, self._latest = trunk / "forks", trunk / "latest"
        self._cooldown = folder.checkpoints / "cooldown"

    def best_start(self, say: Callable[[str], None]) -> str | None:
        """The furthest whole state on this run's path, from the root of the study."""
        trunk = (self._latest, self._forks)
        starts = {step: shelf for shelf in trunk for step in saved_steps(shelf) if step <= self._run.fork}
        starts |= dict.fromkeys(saved_steps(self._cooldown), self._cooldown)
        for step in sorted(starts, reverse=True):
            if not (fault := damage(starts[step] / str(step))):
                return str((starts[step] / str(step)).relative_to(self._folder.root))
            say(f"The checkpoint of step {step:,} is damaged, so we resume from the one before. {fault}")
        return None

    def save(self, saver: Saver, state: TrainState, history: History) -> None:
        step, fork = history.steps, self._run.fork
        state = state._replace(frozen={})  # they are read from their own runs again
        # A trunk that broke is kept too, so that no sibling trains it again.
        if step == fork or (step < fork and history.broke):
            return saver.save(self._forks / str(step), state, history)
        shelf = self._latest if step < fork else self._cooldown

        def keep_two() -> None:
            discard(shelf, before=max((other for other in saved_steps(shelf) if other < step), default=step))

        saver.save(shelf / str(step), state, history, then=keep_two)

    def tidy(self) -> None:
        """For a run that has ended. States past its fork stay: a longer run may resume from them."""
        discard(self._latest, before=self._run.fork)
        self._folder.checkpoints.rmtree(missing_ok=True)
