from typing import Any

import click


@click.command()
@click.argument("model")
@click.option("--text", required=True, help="What the model reads.")
@click.option("--layer", type=int, default=0, show_default=True, help="Counted from 0.")
@click.option("--head", type=int, help="Counted from 0. The default is every head.")
@click.option("--target", help="What the decoder of an encoder-decoder reads.")
@click.option(
    "--kind",
    type=click.Choice(["self", "decoder", "cross"]),
    help="Within the text, within the target, or from the target to the text, which is the default with one.",
)
@click.option("--out", default="attention.png", show_default=True, help="A .png, .svg or .pdf file.")
def attention(model: str, text: str, out: str, **options: Any) -> None:
    """Draw attention maps. MODEL is a run, or a Hugging Face name or folder."""
    from experiments.attention_maps import attention

    attention(model, text, out, **options)
    click.echo(out)
