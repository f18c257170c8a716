from pathlib import Path
from typing import Any

import click

from experiments.cli.output import json_option, print_json
from experiments.cli.study_options import print_columns


def _named(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    named = {}
    for text in texts:
        name, equals, source = text.partition("=")
        if not equals or "/" in name or Path(text).exists():  # as in data/lang=de/
            name, source = Path(text).name.partition(".")[0], text
        if not name or not source or name in named:
            raise click.BadParameter(f"'{text}' needs a name of its own and a path, as in german=de.txt.")
        named[name] = source
    return named


def _size(context: click.Context, parameter: click.Parameter, size: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from scaling.data.config import Bytes

    try:
        return TypeAdapter(Bytes).validate_python(size)
    except ValidationError as error:
        raise click.BadParameter(f"'{size}' is no size of 1KB or more, such as 10MB.") from error


@click.command()
@click.argument("texts", metavar="[LANGUAGE=]TEXT...", nargs=-1, required=True, callback=_named)
@click.option(
    "--tokenizer",
    "-t",
    "tokenizers",
    multiple=True,
    required=True,
    help="A SentencePiece model, a tokenizer.json, a study, a run, `bytes`, or a Hugging Face folder or "
    "name. Repeat it for more.",
)
@click.option("--text-field", default="text", show_default=True, help="Of JSONL, Parquet or TFDS records.")
@click.option("--max-bytes", default="10MB", show_default=True, callback=_size, help="To read of each text.")
@json_option
def fertility(
    texts: dict[str, str], tokenizers: tuple[str, ...], text_field: str, max_bytes: int, as_json: bool
) -> None:
    """Count tokens per word and bytes per token, for each tokenizer on each text.

    A TEXT is a corpus: a file, a folder or a quoted glob. Without a LANGUAGE it is named after its file.
    """
    from experiments.token_counts import fertility

    table = fertility(tokenizers, texts, text_field=text_field, max_bytes=max_bytes).astype(
        {"words": "Int64"}
    )
    rows: list[Any] = table.astype(object).where(table.notna(), None).to_dict("records")
    if as_json:
        return print_json({"fertility": rows})
    headers = ["tokenizer", "vocab", "text", "tokens", "tokens/word", "bytes/token", "chars/token", "unknown"]
    print_columns([*headers, "whole"], map(_cells, rows))
    if unspaced := dict.fromkeys(row["text"] for row in rows if row["words"] is None):
        click.echo(f"\nWords are counted between spaces, so none are given for {', '.join(unspaced)}.")
    losses = {row["tokenizer"]: row["first_loss"] for row in reversed(rows) if row["first_loss"]}
    for tokenizer, loss in reversed(losses.items()):
        click.echo(f"\n{tokenizer} loses text, which can flatter its counts: {loss}.")


def _cells(row: dict[str, Any]) -> list[object]:
    ratios = (row[key] for key in ("tokens_per_word", "bytes_per_token", "characters_per_token"))
    return [
        *(row["tokenizer"], f"{row['vocab_size']:,}", row["text"], f"{row['tokens']:,}"),
        *("-" if ratio is None else f"{ratio:.2f}" for ratio in ratios),
        f"{row['unknown_tokens']:,}",
        "yes" if row["lossless"] else "no",
    ]
