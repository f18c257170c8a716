from typing import Any

import click

from experiments.cli.output import json_option
from experiments.cli.table_options import print_answer

teacher_cost_option = click.option(
    "--teacher-cost",
    type=click.Choice(["none", "use", "all"]),
    default="use",
    show_default=True,
    help="What a student pays for: nothing, its teacher's passes over the text, or its training too.",
)


@click.command()
@click.argument("table", type=click.Path())
@click.option("--flops", multiple=True, metavar="COUNT", help="A budget: distil, or train from scratch?")
@teacher_cost_option
@click.option("--memory", multiple=True, metavar="SIZE", help="A budget such as 4GB: which size and bits?")
@json_option
def stages(table: str, as_json: bool, **questions: Any) -> None:
    """What tuning, distillation, preferences, shots and quantization gave in a study."""
    from analysis import later_stages

    print_answer(later_stages(table, **questions), as_json)
