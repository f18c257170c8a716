"""Groups runs into trunks, and gives each trunk its devices. `plan` shows what `sweep` then follows."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from more_itertools import map_reduce

from analysis.counts import format_count
from experiments.grid import steps_to_execute
from experiments.points import Point
from scaling.errors import UserError
from scaling.train.layout import Execution, Machine, fitting_layouts
from scaling.train.run import Recipe
from scaling.train.trainer import compiled_part

type Phase = Literal["fit", "check", "stage"]

IDLE_SHARE = 0.05  # trunks are spread over more devices until less than this is left idle


class Program(NamedTuple):
    """Trunks with the same one share a compiled step."""

    recipe: Recipe
    execution: Execution


@dataclass(frozen=True, eq=False)
class Trunk:
    """Runs that one group of devices trains in turn. A run without branches is a trunk of its own."""

    points: tuple[Point, ...]
    steps: tuple[int, ...]  # for each, those that no earlier one has taken

    @property
    def role(self) -> Phase:
        return _phase(self.points[0])

    @property
    def flops(self) -> int:
        return sum(self.steps) * self.points[0].run.recipe.flops_per_step

    @property
    def program(self) -> Program:
        return Program(compiled_part(self.points[0].run.recipe), self.points[0].execution)

    def without(self, ended: Collection[Point]) -> "Trunk":
        kept = [
            (point, steps) for point, steps in zip(self.points, self.steps, strict=True) if point not in ended
        ]
        return Trunk(tuple(point for point, _ in kept), tuple(steps for _, steps in kept))

    def __str__(self) -> str:
        last = self.points[-1]
        return str(last).replace(f"on {format_count(last.run.tokens)}", f"to {format_count(last.run.tokens)}")


class Slot(NamedTuple):
    trunk: Trunk
    devices: range
    start: float  # both in FLOPs of one device
    end: float


def trunks_of(points: list[Point]) -> list[Trunk]:
    """In the order of the grid. A run that several variants come to is in one trunk only."""
    members, seen = defaultdict(list), set()
    for point, steps in zip(points, steps_to_execute(points), strict=True):
        if (point.data, point.run) not in seen:
            seen.add((point.data, point.run))
            members[_phase(point), point.data, point.run.trunk if point.branched else point.run].append(
                (point, steps)
            )
    in_order = (sorted(own, key=lambda member: member[0].run.fork) for own in members.values())
    return [Trunk(*zip(*own, strict=True)) for own in in_order]


def _phase(point: Point) -> Phase:
    """A rate check trains with the grid, and may share a trunk with another variant's."""
    return "stage" if point.cast else "check" if point.role == "check" else "fit"


def waves(trunks: list[Trunk]) -> list[list[Trunk]]:
    """Of later stages. Each builds only on those before it."""
    later = map_reduce(
        (trunk for trunk in trunks if trunk.role == "stage"), lambda trunk: trunk.points[0].wave
    )
    return [later[wave] for wave in sorted(later)]


def place(trunks: list[Trunk], machine: Machine) -> list[Slot]:
    """Small models waste many devices, so each trunk gets as few as hold it, unless the rest would idle."""
    choices = {trunk: group_sizes(trunk.program, machine) for trunk in trunks}
    sizes = {trunk: own[0] for trunk, own in choices.items()}
    best = slots = list(_simulate(sizes, machine.devices))
    while idle_share(best, machine.devices) > IDLE_SHARE:
        narrow = [slot for slot in slots if len(slot.devices) < choices[slot.trunk][-1]]
        if not narrow:
            break
        longest = max(narrow, key=lambda slot: slot.end - slot.start).trunk
        sizes[longest] = next(size for size in choices[longest] if size > sizes[longest])
        slots = list(_simulate(sizes, machine.devices))
        best = min(best, slots, key=finish)
    return best


@lru_cache(maxsize=4096)
def group_sizes(program: Program, machine: Machine) -> list[int]:
    """The numbers of devices that a trunk can train on, less those on which it would have to recompute."""
    widest = fitting_layouts(*program, machine)[0]
    layouts = [widest]
    for devices in range(1, machine.devices if machine.hosts == 1 else 0):
        if machine.devices % devices == 0:
            with suppress(UserError):
                layouts.append(fitting_layouts(*program, machine._replace(devices=devices))[0])
    return sorted({layout.devices for layout in layouts if layout.remat <= widest.remat})


def free_group(size: int, busy: Collection[range], devices: int) -> range | None:
    """Groups start at multiples of their size, so that small ones leave room for large ones."""
    taken = {device for group in busy for device in group}
    groups = (range(first, first + size) for first in range(0, devices - size + 1, size))
    return next((group for group in groups if taken.isdisjoint(group)), None)


def finish(slots: list[Slot]) -> float:
    return max((slot.end for slot in slots), default=0)


def idle_share(slots: list[Slot], devices: int) -> float:
    return 1 - sum(slot.trunk.flops for slot in slots) / (devices * finish(slots)) if finish(slots) else 0


def _simulate(sizes: dict[Trunk, int], devices: int) -> Iterator[Slot]:
    """Widest and longest first. Where only one fits at a time, the grid's order gives early results."""
    waiting, running, now = list(sizes), [], 0.0
    if 2 * min(sizes.values(), default=0) <= devices:
        waiting.sort(key=lambda trunk: (-sizes[trunk], -trunk.flops))
    while waiting:
        for trunk in list(waiting):
            busy = [slot.devices for slot in running]
            if sum(map(len, busy)) == devices:
                break
            if group := free_group(sizes[trunk], busy, devices):
                waiting.remove(trunk)
                running.append(Slot(trunk, group, now, now + trunk.flops / len(group)))
                yield running[-1]
        now = min(slot.end for slot in running)
        running = [slot for slot in running if slot.end > now]
