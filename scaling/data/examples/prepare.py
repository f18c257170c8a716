"""Reads examples, and parts them into those to train on and those to score on."""

from etils import epath

from scaling.data.examples.config import ExamplesConfig
from scaling.data.examples.example import Example
from scaling.data.examples.store import write_examples
from scaling.tasks import Generated, Problem


def build_examples(config: ExamplesConfig, folder: epath.Path) -> None:
    task = config.task
    assert task
    train = [
        _posed(task, problem) for problem in task.examples(config.max_examples or task.training_problems)
    ]
    held_out = [_posed(task, problem) for problem in task.problems(config.evaluation_examples)]
    write_examples([train, held_out, []], folder, "", task.model_dump(mode="json"))


def examples_fingerprint(config: ExamplesConfig) -> str:
    """Changes when a file does, and reads none."""
    return ""


def _posed(task: Generated, problem: Problem) -> Example:
    return Example(problem.question, (task.reply(problem),), problem.answer, task.name, problem.id)
