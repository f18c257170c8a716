"""Thinking on a budget: a chain that has not answered at a length is made to (Muennighoff et al. 2025)."""

from collections import defaultdict
from collections.abc import Sequence

from scaling.accounting.flops import reading_flops, writing_flops
from scaling.generate.attempts import Attempt, Posed, Solver
from scaling.generate.sampler import draw
from scaling.generate.samples import Request, Sample

ANSWER_TOKENS = 32


def on_budgets(
    solver: Solver, posed: Sequence[Posed], budgets: Sequence[int], each: int
) -> list[dict[tuple[int, int], Attempt]]:
    """For each problem, its attempts by budget and number. Every budget cuts the same chains."""
    engine, model = solver.engine, solver.engine.model
    cue = model.codec.encode_more(solver.task.answer_cue)
    thinking = solver.sampling.replace(max_tokens=max(budgets) + ANSWER_TOKENS)
    chains = draw(engine, [Request(one.prompt, range(each)) for one in posed], thinking)

    found: list[dict[tuple[int, int], Attempt]] = [{} for _ in posed]
    to_force: dict[tuple[int, tuple[int, ...]], list[tuple[int, int]]] = defaultdict(list)
    for index, (one, samples) in enumerate(zip(posed, chains, strict=True)):
        room = model.config.context - len(one.prompt) - len(cue)
        for budget in budgets:
            for number, sample in enumerate(samples):
                if room < 0 or _answers_within(solver, sample, budget):
                    found[index][budget, number] = solver.attempt(one.prompt, sample)
                else:
                    to_force[index, tuple(sample.tokens[: min(budget, room)])].append((budget, number))

    requests = [Request([*posed[index].prompt, *thought, *cue], [0]) for index, thought in to_force]
    answers = draw(engine, requests, solver.sampling.replace(max_tokens=ANSWER_TOKENS, temperature=0))
    for ((index, thought), keys), request, (answer,) in zip(to_force.items(), requests, answers, strict=True):
        cached, last = len(posed[index].prompt) - 1, solver.attempt(request.prompt, answer)
        flops = writing_flops(model.config, len(thought), cached)
        flops += reading_flops(model.config, len(cue), cached + len(thought))
        text = model.codec.decode_more([*thought, *cue]) + answer.text
        forced = Attempt(text, last.cut_off, len(thought) + last.tokens, flops + last.flops)
        found[index] |= dict.fromkeys(keys, forced)
    return found


def _answers_within(solver: Solver, sample: Sample, budget: int) -> bool:
    if sample.ending != "limit" and len(sample.tokens) <= budget:
        return True
    thought, kept = (
        solver.task.thought(sample.text),
        solver.engine.model.codec.decode_more(sample.tokens[:budget]),
    )
    return len(thought) < len(sample.text) and len(thought) <= len(kept)
