from functools import partial
from typing import Any

import click

from experiments.cli.output import json_option
from experiments.cli.table_options import answer_each_group, table_options


@click.command()
@table_options
@click.option("--dollars", multiple=True, metavar="COUNT", help="A budget such as 50k. Repeatable.")
@click.option("--hours", multiple=True, metavar="COUNT", help="Or so long on all of the hardware.")
@click.option("--flops", multiple=True, metavar="COUNT", help="Or so many FLOPs.")
@click.option("--hardware", default="h100", show_default=True, metavar="[COUNTx]CHIP", help="Such as 8xh100.")
@click.option("--mfu", type=float, help="The share of the peak that training reaches. By default 0.35.")
@click.option("--dollars-per-hour", type=float, help="Your price for one device.")
@click.option("--unique-tokens", multiple=True, metavar="COUNT", help="Data beyond this is repeated.")
@json_option
def budget(hardware: str, **options: Any) -> None:
    """The size, tokens, loss, hours and cost of the best model for a budget, from the runs of TABLE."""
    from experiments.budgeting import budget
    from experiments.hardware import parse_hardware

    own = {key: value for key in ("mfu", "dollars_per_hour") if (value := options.pop(key)) is not None}
    asked = {key: options.pop(key) for key in ("dollars", "hours", "flops", "unique_tokens")}
    answer_each_group(partial(budget, hardware=parse_hardware(hardware) | own, **asked), **options)
