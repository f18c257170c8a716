"""What the commands that read a table share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from analysis.errors import AnalysisError
from experiments.cli.output import print_json

if TYPE_CHECKING:
    from analysis.summary import Summarised
    from analysis.tables import Runs


def assignments(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    """The callback of a repeatable NAME=VALUE option."""
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not of the form {param.metavar}.")
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in texts)}


def reading_options[Command: Callable[..., Any]](
    *, roles: str, conditions: str, group: str, pooled: str
) -> Callable[[Command], Command]:
    """Adds the options with which any table is read. The arguments go into their help."""
    options = [
        click.option(
            "--column",
            "columns",
            multiple=True,
            metavar="ROLE=HEADER",
            callback=assignments,
            help=f"The column that holds {roles} or another role.",
        ),
        click.option("--where", multiple=True, metavar="CONDITION", help=f"Keep rows: {conditions}."),
        click.option(
            "--group-by",
            "by",
            multiple=True,
            metavar="HEADER",
            callback=lambda ctx, param, headers: headers or None,
            help=f"Treat each value of this column as a {group} of its own.",
        ),
        click.option("--pool", is_flag=True, help=f"Take several {pooled} or variants as one."),
    ]

    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def table_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Adds TABLE, `by`, and the options of analysis.tables.reader.Reading."""
    checks = click.option(
        "--include-checks", is_flag=True, help="Also use the runs held out to check a forecast."
    )
    curves = click.option(
        "--include-curves", is_flag=True, help="Use every row of a run that has several, not only its last."
    )
    reading = reading_options(
        roles="params, tokens, flops, loss",
        conditions="variant=base, 'params<1B'",
        group="recipe",
        pooled="corpora",
    )
    return click.argument("table", type=click.Path())(reading(checks(curves(command))))


def answer_each_group(
    answer: "Callable[[Runs], Summarised]",
    table: str,
    as_json: bool,
    needs: Sequence[str] = ("params", "tokens", "loss"),
    by: Sequence[str] | None = None,
    **reading: Any,
) -> None:
    """Print the answer for the table, or for each of its groups."""
    from analysis import read_groups

    answers = {}
    for name, runs in read_groups(table, by or (), needs, **reading).items():
        prefix = f"{name}: " if by else ""
        try:
            answers[name] = answer(runs)
        except AnalysisError as error:
            raise AnalysisError(f"{prefix}{error}") from error
        if as_json:
            document = answers[name].to_dict()
            for line in dict.fromkeys([*document.get("warnings", []), *document["notes"], *runs.caveats()]):
                click.echo(prefix + line, err=True)
    if not by:
        print_answer(answers[""], as_json)
    elif as_json:
        print_json({"groups": {name: each.to_dict() for name, each in answers.items()}})
    else:
        click.echo("\n\n".join(f"== {name} ==\n\n{each}" for name, each in answers.items()))


def print_answer(answer: "Summarised", as_json: bool) -> None:
    if as_json:
        print_json(answer.to_dict())
    else:
        click.echo(answer)
