"""Has one model attempt one task, and fills in the rows that a table of samples lacks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched, product
from typing import Any, NamedTuple

from experiments.progress import Progress
from experiments.samples_table import Row, SamplesTable
from experiments.think_settings import Thinking
from scaling.accounting.params import count_params
from scaling.config import digest
from scaling.errors import UserError
from scaling.generate.attempts import Attempt, Posed, Solver
from scaling.generate.budgets import on_budgets
from scaling.generate.choice import Choice
from scaling.generate.engine import Engine
from scaling.generate.samples import Endings, Sampling
from scaling.generate.step_search import search_steps
from scaling.generate.unmasking import Unmasker, UnmaskingSolver
from scaling.generate.verifier import AnyVerifier, Verifier
from scaling.generate.writers import diffuses
from scaling.model.language_model import LanguageModel
from scaling.tasks import Task

ROUND = 128  # problems whose budgets or searches run together, and are lost together in a kill
INCIDENTAL = {"source", "examples_from", "data_dir", "training_problems"}  # each problem has its own hash

type Missing = list[list[int]]
"""For each problem, the places among a method's keys of the rows that the table lacks."""
type Solved = Iterator[tuple[int, list[Attempt]]]


class Method(NamedTuple):
    keys: list[Row]  # what tells the rows of one problem apart
    solve: Callable[[Solver, Missing], Solved]


class Thinker:
    def __init__(
        self, model: LanguageModel, task: Task, settings: Thinking, verifier: AnyVerifier | None = None
    ) -> None:
        """Checks all that can be checked without the weights."""
        self._model, self._task, self._settings, self._verifier = model, task, settings, verifier
        self._sampling = Sampling(
            **settings.model_dump(include={*Choice.model_fields, "seed"}),
            max_tokens=settings.max_tokens or task.longest_reply(),
            stop=(*task.stop, *settings.stop),
        )
        examples, chat = task.examples(settings.shots), settings.chat and model.codec.has_chat_template
        self._posed = [
            Posed(problem, model.codec.encode_prompt(task.prompt(problem, examples, chat)))
            for problem in task.problems(settings.problems)
        ]
        Endings(model, self._sampling).limit(max((one.prompt for one in self._posed), key=len))

        if diffuses(model):
            self._methods = self._steps()
        else:
            self._methods = [self._samples(), self._greedy()] if settings.temperature else [self._samples()]
        # A direct answer has no thought to cut and no steps to search, and both go from left to right.
        if task.form == "chain" and not diffuses(model):
            self._methods += [self._budgets()] if settings.budgets else []
            self._methods += map(self._search, dict.fromkeys(settings.search_widths))

        # Precision is left out, so that a CPU may end what a GPU began.
        judge, asked = verifier and verifier.model.identity, task.model_dump(mode="json", exclude=INCIDENTAL)
        setup = digest(model.identity, self._sampling, settings.shots, settings.remasking, asked, judge)
        as_trained = model.task and model.task["form"] == task.form
        self._problem_rows = [
            {
                "model": model.name,
                "task": task.label,
                "variant": model.training["variant"] if as_trained else task.form,
                **{key: model.training.get(key) for key in ("run", "train_tokens", "train_flops")},
                "params": count_params(model.config).params,
                "scorer": "verifier" if verifier else "logprob",
                "temperature": settings.temperature,
                "choices": task.choices,
                "setup": f"s{setup}",
                "problem_id": problem.id,
                "difficulty": problem.difficulty,
                "problem_hash": f"p{digest(prompt, problem.answer)}",
            }
            for problem, prompt in self._posed
        ]
        self.digest = digest(self._problem_rows[0])
        """Equal for thinkers that can share a table."""

    def wanted(self) -> Iterator[Row]:
        return (row | key for method in self._methods for row in self._problem_rows for key in method.keys)

    def check(self, table: SamplesTable) -> None:
        table.require_same_setup(self._problem_rows)

    def fill(self, table: SamplesTable, progress: Progress) -> None:
        """Of a table that has passed `check`."""
        missing = [
            [
                [at for at, key in enumerate(method.keys) if row | key not in table]
                for row in self._problem_rows
            ]
            for method in self._methods
        ]
        if not (work := sum(bool(places) for own in missing for places in own)):
            return
        with progress.counting(f"sampling {self._model.name}", work) as advance:
            solver = self._solver()
            for method, lacking in zip(self._methods, missing, strict=True):
                for index, attempts in method.solve(solver, lacking):
                    keys = [method.keys[at] for at in lacking[index]]
                    table.append(
                        self._row(solver, index, one) | key for key, one in zip(keys, attempts, strict=True)
                    )
                    advance()

    def _solver(self) -> Solver:
        settings, rest = self._settings, (self._task, self._sampling, self._verifier)
        if diffuses(self._model):
            return UnmaskingSolver(Unmasker(self._model, settings.remasking, settings.precision), *rest)
        return Solver(Engine(self._model, precision=settings.precision), *rest)

    def _samples(self) -> Method:
        keys = [{"sample": number} for number in range(self._settings.samples)]
        return Method(keys, lambda solver, missing: solver.attempts(self._posed, missing))

    def _steps(self) -> list[Method]:
        """A diffusion model's thinking budget is its number of steps."""
        masks = min(self._sampling.max_tokens, self._model.config.context)
        counts = self._settings.steps or [2**power for power in range(masks.bit_length())]
        return [
            self._in_rounds(
                [{"thinking_budget": steps, "sample": number} for number in range(self._settings.samples)],
                partial(UnmaskingSolver.in_steps, steps=steps, samples=self._settings.samples),
            )
            for steps in sorted(set(counts))
        ]

    def _greedy(self) -> Method:
        """What sampling has to beat."""

        def solve(solver: Solver, missing: Missing) -> Solved:
            return replace(solver, sampling=self._sampling.replace(temperature=0)).attempts(
                self._posed, missing
            )

        return Method([{"greedy": True, "sample": 0}], solve)

    def _budgets(self) -> Method:
        budgets, each = sorted(set(self._settings.budgets)), self._settings.budget_samples
        if budgets[-1] > self._sampling.max_tokens:
            raise UserError(f"A budget of {budgets[-1]:,} is over max_tokens, {self._sampling.max_tokens:,}.")
        pairs = list(product(budgets, range(each)))
        return self._in_rounds(
            [{"thinking_budget": budget, "sample": number} for budget, number in pairs],
            lambda solver, posed: [
                [own[pair] for pair in pairs] for own in on_budgets(solver, posed, budgets, each)
            ],
        )

    def _search(self, width: int) -> Method:
        if not self._verifier:
            raise UserError(f"A search needs a verifier, and there is none for {self._model.name}.")
        if not isinstance(self._verifier, Verifier):
            raise UserError(
                f"A search rates unfinished chains, and the reward model {self._verifier.model.name} knows "
                "only whole replies. Leave out the search widths, or train one with `objective: verify`."
            )
        return self._in_rounds(
            [{"search_width": width, "sample": 0}],
            lambda solver, posed: [[best] for best in search_steps(solver, posed, width)],
        )

    def _in_rounds(
        self, keys: list[Row], attempt: Callable[[Any, list[Posed]], list[list[Attempt]]]
    ) -> Method:
        """`attempt` gives each problem an attempt for every key."""

        def solve(solver: Solver, missing: Missing) -> Solved:
            for indexes in batched((index for index, places in enumerate(missing) if places), ROUND):
                for index, attempts in zip(
                    indexes, attempt(solver, [self._posed[i] for i in indexes]), strict=True
                ):
                    yield index, [attempts[at] for at in missing[index]]

        return Method(keys, solve)

    def _row(self, solver: Solver, index: int, attempt: Attempt) -> Row:
        problem, prompt = self._posed[index]
        return {
            **self._problem_rows[index],
            **attempt._asdict(),
            **solver.check(problem, attempt)._asdict(),
            "score": attempt.score if self._verifier else attempt.logprob,
            "prompt_flops": solver.prompt_flops(prompt),
        }
