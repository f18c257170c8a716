"""What the commands that generate text share."""

from collections.abc import Callable
from typing import Any

import click

_OPTIONS = [
    click.option("--max-tokens", metavar="COUNT", help="The longest that a sample may be."),
    click.option("--temperature", type=float, help="0 is greedy. The default is 1."),
    click.option("--top-k", type=int, help="Draw among the k likeliest tokens."),
    click.option("--top-p", type=float, help="Draw among the likeliest tokens that hold this probability."),
    click.option("--stop", multiple=True, metavar="TEXT", help="End a sample before this text."),
    click.option("--seed", type=int),
    click.option("--chat/--no-chat", default=None, help="Use the model's chat template, if it has one."),
    click.option(
        "--precision", type=click.Choice(["bfloat16", "float32"]), help="By default float32 on a CPU."
    ),
]


def sampling_options[F: Callable[..., Any]](command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}
