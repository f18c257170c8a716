from pathlib import Path
from typing import Any

import click

from experiments.cli.output import json_option, print_json
from experiments.cli.stages import teacher_cost_option
from experiments.cli.table_options import table_options


@click.command()
@table_options
@click.option(
    "--out", type=click.Path(), help="By default report.html, inside TABLE if that is a study folder."
)
@click.option("--flops", multiple=True, metavar="COUNT", help="Budgets to forecast. By default 10x and 100x.")
@teacher_cost_option
@json_option
def report(table: str, out: str | None, as_json: bool, **options: Any) -> None:
    """Write one self-contained HTML page about TABLE."""
    from analysis import write_report

    path = write_report(table, out or Path(table if Path(table).is_dir() else "") / "report.html", **options)
    if as_json:
        print_json({"report": str(path)})
    else:
        click.echo(path)
