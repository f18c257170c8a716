"""Long addition: `47+85=` is answered `7+5+0=12,4+8+1=13,#132`."""

from typing import ClassVar

from scaling.tasks.columns import Columns
from scaling.tasks.generated import Range


class Addition(Columns):
    name: str = "addition"
    difficulty: Range = (3, 5)

    sign: ClassVar[str] = "+"

    def columns(self, left: list[int], right: list[int]) -> list[list[tuple[str, int]]]:
        return [[(f"{a}+{b}", a + b)] for a, b in zip(left, right, strict=True)]

    def instruction(self) -> str:
        return "Add the numbers. A step adds the digits of one column and the carry, as in 7+5+0=12."
