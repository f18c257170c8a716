"""The finding that answers: at this budget, distil or train from scratch?"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.counts import format_count
from analysis.stages.distillation.contest import COUNTINGS, MEANINGS, Answer, Contest
from analysis.stages.distillation.paths import LEVEL, Path, Reached, of_size
from analysis.stages.finding import Finding, Questions, TeacherCost
from analysis.stages.noise import Noise
from analysis.summary import Block, json_safe

PAYS_FOR = {
    "none": "nothing of its teacher",
    "use": "its teacher's passes over the text",
    "all": "its teacher's passes and training",
}


class Choice(Finding):
    def __init__(
        self, title: str, students: list[Path], scratch: list[Path], noise: Noise, questions: Questions
    ) -> None:
        self.title, self.noise = title, noise
        self.counted: TeacherCost = questions.teacher_cost
        sizes = sorted({path.params for path in students})
        contests = [Contest(None, students, scratch, noise)]
        contests += [Contest(size, of_size(students, size), of_size(scratch, size), noise) for size in sizes]
        self.contests = [contest for contest in contests if contest.scratch]
        self.unmatched = [contest.size for contest in contests if not contest.scratch]
        self.answers: list[tuple[Contest, float, dict[TeacherCost, Answer]]] = [
            (contest, budget, {how: contest.answer(budget, how) for how in COUNTINGS})
            for contest in self.contests
            for budget in questions.flops or contest.usual_budgets(self.counted)
        ]

    def summary(self) -> list[Block]:
        if not self.contests:
            return [
                "No causal model was trained from scratch on this corpus and tokenizer, so nothing compares."
            ]
        verdicts = {answer.verdict for *_, answers in self.answers for answer in answers.values()}
        others = [f"for {PAYS_FOR[how]} ({how})" for how in COUNTINGS if how != self.counted]
        notes = [
            f"The last two columns count differently. A student pays {', or '.join(others)}.",
            *(
                f'"{verdict.capitalize()}": {text}.'
                for verdict, text in MEANINGS.items()
                if verdict in verdicts
            ),
            "A loss with * is that of a way's longest run, which cost less than the budget.",
        ]
        return [
            f"The best held-out loss of each way at equal FLOPs, where a student pays for "
            f"{PAYS_FOR[self.counted]} (teacher cost {self.counted}). It is interpolated along the tokens "
            "of each size that was trained, and holds for those sizes and teachers alone.",
            table := pd.DataFrame([self._line(*answer) for answer in self.answers]),
            " ".join(notes if "*" in table.to_string() else notes[:-1]),
            " ".join(self._caveats()),
        ]

    def to_dict(self) -> dict[str, Any]:
        def way(best: Reached | None) -> dict[str, Any] | None:
            return best and best._asdict() | {"path": best.path.way, "params": best.path.params}

        def told(answer: Answer) -> dict[str, Any]:
            return answer._asdict() | {"distilled": way(answer.distilled), "scratch": way(answer.scratch)}

        answers = [
            {"params": contest.params, "flops": budget, **told(own[self.counted])}
            | {"by_teacher_cost": {how: told(answer) for how, answer in own.items()}}
            for contest, budget, own in self.answers
        ]
        return json_safe(
            {"teacher_cost": self.counted, "seed_noise": self.noise.deviation, "answers": answers}
        )

    def figures(self) -> dict[str, Callable[[Axes], Axes]]:
        return {f"The best loss for a budget (size: {one.size})": one.draw for one in self.contests}

    def _line(self, contest: Contest, budget: float, answers: dict[TeacherCost, Answer]) -> dict[str, str]:
        def loss(best: Reached | None) -> str:
            return f"{best.loss:.3f}{'' if best.spends_all else '*'}" if best else "-"

        verdict, distilled, scratch, gap, margin = answers[self.counted]
        return {
            "size": contest.size,
            "FLOPs": f"{budget:.3g}".replace("e+", "e"),
            "best student": f"{format_count(distilled.path.params)} {distilled.path.way}"
            if distilled
            else "-",
            "distilled": loss(distilled),
            "scratch": loss(scratch),
            "gap": "-" if np.isnan(gap) else f"{gap:+.1%}" + ("" if np.isnan(margin) else f" ± {margin:.1%}"),
            "answer": verdict,
        } | {how: answer.verdict for how, answer in answers.items() if how != self.counted}

    def _caveats(self) -> Iterator[str]:
        if self.noise.degrees_of_freedom:
            yield f"Seeds move a loss by {self.noise.deviation:.1%}, and ± is a {LEVEL:.0%} interval."
        else:
            yield "No run has a second seed, so it is unknown whether a gap is more than noise."
        if self.unmatched:
            yield f"No model of {' or '.join(self.unmatched)} parameters was trained from scratch."
        if any(path.parent for path in self.contests[0].students):
            yield "A student with a parent pays for that parent's training too."
        if any(np.isnan(path.costs("all")[0]) for path in self.contests[0].students):
            yield "Students are left out wherever their cost is unknown."
