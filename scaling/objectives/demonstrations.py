"""The questions of an in-context evaluation, each with the worked examples that stand before it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from random import Random
from typing import NamedTuple

from more_itertools import unique_everseen

from scaling.data.examples.example import Example, plain_text
from scaling.data.examples.store import ExampleStore
from scaling.errors import UserError
from scaling.model.language_model import Message, Prompt
from scaling.tasks import Generated
from scaling.tasks.lookup import Lookup


class Question(NamedTuple):
    asked: Example
    shown: list[Example]  # the nearest first: one more shot only adds to the start of the prompt

    def prompt(self, shots: int, separator: str) -> Prompt:
        """In the question's own form: plain text, or turns with its system turn at their head."""
        shown = self.shown[:shots][::-1]
        if isinstance(own := self.asked.prompt, str):
            return separator.join([*(plain_text(one.prompt) + one.replies[0] for one in shown), own])
        earlier = [turn for one in shown for turn in _turns(one)]
        system = [turn for turn in own[:1] if turn["role"] == "system"]
        return [*system, *earlier, *own[len(system) :]]


def questions_of(
    store: ExampleStore, task: Generated | None, shots: int, shuffled: bool, seed: int
) -> Iterator[Question]:
    """Each has `shots` demonstrations, or all that there are. The control shows the same inputs."""
    for number, (asked, pool) in enumerate(_pools(store, task, shots > 0)):
        # Of `Random`, only `random` promises the same stream in every release.
        picks, labels = (Random(f"{purpose} {seed} {number}") for purpose in ("inputs", "labels"))
        order = islice(unique_everseen(_below(len(pool), picks) for _ in count()), len(pool))
        drawn = (pool[at] for at in order)
        # In an episode an input comes again, and that is what there is to learn from.
        others = drawn if isinstance(task, Lookup) else (one for one in drawn if _gist(one) != _gist(asked))
        shown = list(islice(others, shots))
        yield Question(asked, [_relabelled(one, pool, labels) for one in shown] if shuffled else shown)


def _pools(
    store: ExampleStore, task: Generated | None, needed: bool
) -> Iterator[tuple[Example, Sequence[Example]]]:
    """Each question, and the examples that may be shown with it."""
    if isinstance(task, Lookup):
        for episode in store.held_out:
            pairs = task.questions_in(plain_text(episode.prompt) + episode.replies[0])
            *pool, asked = (
                Example(text, labels, None, episode.task, episode.place) for text, labels in pairs
            )
            yield asked._replace(answer=episode.answer), pool
        return
    ready, by_task = _answered if task else _spaced, defaultdict(list)
    for one in store.train if needed else ():
        by_task[one.task].append(ready(one))
    yield from ((ready(one), by_task[one.task]) for one in store.held_out)


def _answered(example: Example) -> Example:
    if not (example.replies and all(example.replies)):
        raise UserError(f"{example.place} has no reply, or an empty one, so it cannot be shown or scored.")
    return example._replace(replies=tuple(dict.fromkeys(example.replies)))


def _spaced(example: Example) -> Example:
    """A choice follows plain text after a space. That is the choice's, since tokens begin with theirs."""
    if len(example.replies) > 1 and isinstance(example.prompt, str):
        text = example.prompt.rstrip(" ")
        space = "" if text[-1:].isspace() else " "
        choices = (one if not one or one[0].isspace() else space + one for one in example.replies)
        example = example._replace(prompt=text, replies=tuple(choices))
    return _answered(example)


def _relabelled(example: Example, pool: Sequence[Example], lots: Random) -> Example:
    """Any of its choices (Min et al. 2022), or else any example's reply.

    To permute only the labels that are shown would leave a single shot as it was.
    """
    if len(example.replies) > 1:
        return example._replace(replies=(example.replies[_below(len(example.replies), lots)],))
    return example._replace(replies=pool[_below(len(pool), lots)].replies)


def _turns(example: Example) -> list[Message]:
    own = (
        [Message(role="user", content=example.prompt)] if isinstance(example.prompt, str) else example.prompt
    )
    reply = Message(role="assistant", content=example.replies[0])
    return [*(turn for turn in own if turn["role"] != "system"), reply]


def _gist(example: Example) -> list[str]:
    return plain_text(example.prompt).split()


def _below(limit: int, lots: Random) -> int:
    return int(lots.random() * limit)
