"""Which models can be sampled, and by which sampler."""

from collections.abc import Sequence

from scaling.errors import UserError
from scaling.model.language_model import LanguageModel
from scaling.objectives import OBJECTIVES, Diffusion, Objective


def writers(models: Sequence[LanguageModel]) -> list[LanguageModel]:
    """Those that can be sampled, of which there must be one."""
    if able := [model for model in models if diffuses(model) or _continues(model)]:
        return able
    raise UserError(
        f"{models[0].name} was trained with the objective {models[0].training['objective']}, and cannot be "
        "sampled. That takes a decoder that reads from left to right, or a diffusion model."
    )


def diffuses(model: LanguageModel) -> bool:
    return issubclass(_objective(model), Diffusion)


def _continues(model: LanguageModel) -> bool:
    return model.config.architecture == "decoder" and not _objective(model).masks_attention


def _objective(model: LanguageModel) -> type[Objective]:
    return OBJECTIVES[model.training.get("objective", "causal")]
