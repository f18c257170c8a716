"""Models that share every setting, and so differ only in size and training."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from analysis.sampling.model_curves import ModelCurves


@dataclass(frozen=True, eq=False)
class Family:
    where: dict[str, str]  # the settings that tell it from the others
    models: dict[str, ModelCurves]

    @property
    def name(self) -> str:
        """Empty if the table has no other family."""
        if self.where and len(self.models) == 1:
            return next(iter(self.models))
        parts = [
            value if header == "variant" and value else f"{header}={value}"
            for header, value in self.where.items()
        ]
        return ", ".join(parts)

    def titled(self, text: str) -> str:
        return f"{self.name}: {text}" if self.name else text


def families(models: Iterable[ModelCurves]) -> list[Family]:
    """Of the models that have ordinary samples."""
    sampled = {model.samples.model: model for model in models if model.draws.ordinary}
    settings = pd.DataFrame([model.samples.settings for model in sampled.values()], list(sampled))
    telling: list[str] = []
    for header in sorted(settings.columns, key=lambda header: header != "variant"):
        if len(settings[[*telling, header]].drop_duplicates()) > (
            settings.groupby(telling).ngroups if telling else 1
        ):
            telling.append(header)
    members: dict[tuple[str, ...], dict[str, ModelCurves]] = {}
    for name, model in sampled.items():
        members.setdefault(tuple(model.samples.settings[header] for header in telling), {})[name] = model
    return [Family(dict(zip(telling, values, strict=True)), each) for values, each in members.items()]
