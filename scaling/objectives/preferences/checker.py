"""Whether a reply is right, by a generated task's own checker or by an example's answer."""

from collections.abc import Callable
from functools import cache

from scaling.data.examples.example import Example, plain_text
from scaling.data.examples.replies import Reply
from scaling.data.examples.store import ExampleStore
from scaling.errors import UserError
from scaling.tasks import Problem, Task, stored_task
from scaling.tasks.questions import Questions


def has_checker(store: ExampleStore) -> bool:
    return all(example.answer is not None for example in store.held_out)


def checker_of(store: ExampleStore, example: Example) -> Callable[[Reply], bool]:
    """A reply that was cut off is wrong, or nothing would teach a model to stop."""
    if example.answer is None:
        raise UserError(f"{example.place} has no answer to check replies against. Add one, or name a judge.")
    problem, task = Problem(example.place, plain_text(example.prompt), example.answer), _task(store)
    return cache(lambda reply: reply.ended and task.check(problem, reply.text).correct)


@cache
def _task(store: ExampleStore) -> Task:
    return stored_task(store.manifest.task) or Questions(source="")
