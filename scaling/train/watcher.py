from scaling.train.folder import Result
from scaling.train.history import History


class Watcher:
    """Hears how a run goes."""

    def say(self, message: str) -> None: ...

    def note(self, message: str) -> None:
        """Other runs may have the same to say."""

    def step(self, history: History) -> None: ...

    def ended(self, result: Result) -> None:
        """Called on the leader once the result is on file, by when the next run may have begun."""
