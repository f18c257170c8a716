from pathlib import Path
from typing import Any

import click

from experiments.cli.output import json_option
from experiments.cli.table_options import answer_each_group, assignments, table_options


def _numbers(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    return {name: click.FLOAT(text, param, ctx) for name, text in assignments(ctx, param, texts).items()}


@click.command()
@table_options
@click.option("--law", default="additive", show_default=True, help="An unknown name lists them all.")
@click.option("--objective", help="huber (the default for loss), squares or log-squares.")
@click.option("--pin", multiple=True, metavar="NAME=VALUE", callback=_numbers, help="Fix a coefficient.")
@click.option("--resamples", default=1000, show_default=True, help="Bootstrap draws behind the intervals.")
@click.option("--resample-by", help="trunks, sizes or rows. By default the coarsest that can work.")
@click.option(
    "--save", type=click.Path(dir_okay=False), help="Write the fit to a file, for analysis.load_fit."
)
@json_option
def fit(
    law: str,
    objective: str | None,
    pin: dict[str, float],
    resamples: int,
    resample_by: str | None,
    save: str | None,
    **options: Any,
) -> None:
    """Fit a named law to TABLE, a file of runs or a study folder."""
    import analysis
    from analysis.laws import find_law

    if save and options["by"]:
        raise click.UsageError("--save writes one fit. Pick its group with --where.")
    if save and not save.endswith(".json"):
        raise click.UsageError("--save writes JSON, so its file's name must end in .json.")
    if save and Path(save).resolve() == Path(options["table"]).resolve():
        raise click.UsageError("--save would overwrite the table. Give it another name.")

    def answer(runs: Any) -> analysis.Fit:
        fitted = analysis.fit(
            runs, law, objective=objective, pin=pin, resamples=resamples, resample_by=resample_by
        )
        if save:
            fitted.save(save)
        return fitted

    answer_each_group(answer, needs=find_law(law).needs, **options)
