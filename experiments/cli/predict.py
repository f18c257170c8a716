from typing import Any

import click

from experiments.cli.output import json_option
from experiments.cli.table_options import answer_each_group, table_options


@click.command()
@table_options
@click.option(
    "--params", multiple=True, metavar="COUNT", help="The size to forecast, such as 7B. Repeatable."
)
@click.option("--tokens", multiple=True, metavar="COUNT", help="Its training tokens.")
@click.option("--flops", multiple=True, metavar="COUNT", help="A budget. Alone, it also gets its best split.")
@click.option("--unique-tokens", multiple=True, metavar="COUNT", help="Data beyond this is repeated.")
@click.option("--at", type=click.Path(), metavar="TABLE", help="A table of runs to forecast.")
@json_option
def predict(at: str | None, **options: Any) -> None:
    """Forecast larger runs from TABLE, with a 90% interval and a backtest."""
    import analysis
    from analysis.tables.targets import read_targets, require_same_loss

    asked = {name: options.pop(name) for name in ("params", "tokens", "flops", "unique_tokens")}
    targets = read_targets(at, options["columns"]) if at else None

    def answer(runs: Any) -> analysis.Forecast:
        if at:
            require_same_loss(runs, at)
        return analysis.predict(runs, at=targets, **asked)

    answer_each_group(answer, **options)
