"""Long multiplication: `47*85=` is answered `7*5+0=35,7*8+3=59,4*5+59=79,4*8+7=39,#3995`.

A step is one product of digits. Whole partial products would leave most of the work inside a step.
"""

from typing import ClassVar

from scaling.tasks.columns import Columns
from scaling.tasks.generated import Range


class Multiplication(Columns):
    name: str = "multiplication"
    difficulty: Range = (2, 3)

    sign: ClassVar[str] = "*"

    def columns(self, left: list[int], right: list[int]) -> list[list[tuple[str, int]]]:
        columns = [[] for _ in range(len(left) + len(right) - 1)]
        for i, a in enumerate(left):
            for j, b in enumerate(right):
                columns[i + j].append((f"{a}*{b}", a * b))
        return columns

    def instruction(self) -> str:
        return (
            "Multiply the numbers. A step adds one product of digits to the total of its column, "
            "which starts from the carry, as in 7*8+3=59."
        )
