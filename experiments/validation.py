"""Users' settings to a typed section, or to one plain sentence about what is wrong with them."""

from typing import Any

from pydantic import ValidationError

from analysis.counts import parse_count
from scaling.config import Config
from scaling.errors import UserError

PLAINER = {"tuple_type": "expected a list in brackets", "model_type": "expected a section of keys and values"}


def validate[C: Config](section: type[C], document: dict[str, Any], place: str) -> C:
    try:
        return section.model_validate(document, context={"parse_count": parse_count})
    except ValidationError as error:
        fault = error.errors()[0]
        key = (place + ".".join(map(str, fault["loc"]))).rstrip(".") or "the study"
        problem = PLAINER.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        if fault["type"] != "value_error" and not isinstance(fault["input"], dict | list):
            problem += f", not {fault['input']!r}"
        raise UserError(f"In {key}: {problem.rstrip('.')}.") from error
