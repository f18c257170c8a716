import shlex
from typing import Any

import click

from experiments.cli.output import json_option, print_json, resumable
from experiments.cli.sampling_options import given, sampling_options


def _counts(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    return text.split(",") if text else None


@click.command()
@click.argument("model")
@click.option("--task", help="modular, addition, multiplication, gsm8k, tfds:NAME or a JSONL file.")
@click.option("--out", default="samples.csv", show_default=True, type=click.Path(), help="The table to fill.")
@click.option("--problems", metavar="COUNT", help="The first so many, or `all`. The default is 200.")
@click.option("--samples", "-n", metavar="COUNT", help="For each problem. The default is 16.")
@click.option(
    "--form", type=click.Choice(["chain", "direct"]), help="Whether the model is to show its steps."
)
@click.option("--shots", metavar="COUNT", help="Worked examples before each question.")
@click.option("--examples-from", type=click.Path(), help="A JSONL file with those examples.")
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="A setting of the task.")
@click.option("--verifier", metavar="RUN", help="Scores the samples. By default the study's own, if any.")
@click.option("--budgets", metavar="0,16,64", callback=_counts, help="Force the answer after so many tokens.")
@click.option("--budget-samples", metavar="COUNT", help="For each problem and budget. The default is 4.")
@click.option("--search-widths", metavar="4,16", callback=_counts, help="Search by steps under the verifier.")
@click.option("--steps", metavar="1,2,4", callback=_counts, help="Of a diffusion model, as its budgets.")
@click.option("--remasking", type=click.Choice(["low_confidence", "random"]), help="What it masks again.")
@sampling_options
@json_option
def think(
    model: str,
    task: str | None,
    out: str,
    form: str | None,
    examples_from: str | None,
    overrides: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Draw and check chains of thought, into a table for `scaling curves`. Run it again to resume or to add.

    MODEL is a run, a study, or a Hugging Face name or folder. A model that was trained on a task needs
    no --task.
    """
    with resumable():
        import analysis
        from experiments.documents import parse_override
        from experiments.thinking import think

        task_settings = given({"form": form, "examples_from": examples_from})
        for override in overrides:
            task_settings |= parse_override(override.removeprefix("task."))
        settings = given(options)
        if options["problems"] == "all":
            settings["problems"] = None
        table = think(model, task, out, task_settings=task_settings, **settings)
    found = analysis.curves(table)
    if as_json:
        return print_json({"table": str(table)} | found.to_dict())
    click.echo(f"{found}\n\nFor figures: scaling curves {shlex.quote(str(table))} --report curves.html")
