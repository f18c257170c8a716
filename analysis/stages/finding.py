from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from matplotlib.axes import Axes

from analysis.summary import Summarised

type TeacherCost = Literal["none", "use", "all"]


@dataclass(frozen=True)
class Questions:
    """What the user wants to know. Each finding reads what concerns it."""

    flops: tuple[float, ...] = ()  # budgets at which to choose between distilling and training from scratch
    teacher_cost: TeacherCost = "use"  # nothing, its passes over the student's text, or its training too
    memory: tuple[float, ...] = ()  # budgets in bytes, for which to choose a size and its bits


class Finding(Summarised):
    title: str

    def figures(self) -> dict[str, Callable[[Axes], Axes]]:
        """By caption."""
        return {}
