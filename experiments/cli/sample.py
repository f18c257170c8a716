from typing import Any

import click

from experiments.cli.output import json_option, print_json
from experiments.cli.sampling_options import given, sampling_options


@click.command()
@click.argument("model")
@click.option("--prompt", "prompts", multiple=True, metavar="TEXT", help="May be given several times.")
@click.option("--samples", "-n", metavar="COUNT", help="For each prompt. The default is 1.")
@click.option("--beams", type=int, help="Search for the likeliest text with this many beams.")
@click.option("--steps", metavar="COUNT", help="Of a diffusion model. The default is one for each token.")
@click.option("--remasking", type=click.Choice(["low_confidence", "random"]), help="What it masks again.")
@sampling_options
@json_option
def sample(model: str, prompts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Generate text. MODEL is a run, a study, or a Hugging Face name or folder."""
    from experiments.sampling import sample

    table = sample(model, prompts or "", **given(options))
    if as_json:
        return print_json({"samples": table.to_dict("records")})
    for row in table.to_dict("records"):
        if len(table) > 1:
            click.secho(f"--- {row['model']}, {row['prompt'][:40]!r}, sample {row['sample']}", dim=True)
        click.echo(row["text"])
    if cut_off := (table.ending == "limit").sum():
        click.echo(f"{cut_off} sample(s) reached --max-tokens or the end of the context.", err=True)
