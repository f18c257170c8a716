"""Divides a study into a cluster's jobs, and says how many devices each asks for."""

from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from experiments.launchers.launching import Order
from experiments.placement import Trunk, group_sizes
from experiments.study import Hardware
from scaling.errors import UserError


class Shape(NamedTuple):
    nodes: int
    gpus: int  # on each

    @property
    def devices(self) -> int:
        return self.nodes * self.gpus


NO_GPU = Shape(1, 0)


class Batch(NamedTuple):
    """Jobs of one shape, one for each part. The part None is all that is left of the study."""

    name: str
    shape: Shape
    parts: list[str | None]


def stages(order: Order, per_node: int) -> list[list[Batch]]:
    """Each stage waits for the one before it."""
    whole = _whole(order.hardware, per_node)
    choices = {trunk: _shapes(trunk, order.hardware, whole) for trunk in order.trunks}
    if order.rehearse:  # which has other trunks than the study
        return [[Batch("rehearsal", whole, [None])]]

    grid = [trunk for trunk in order.trunks if trunk.role == "fit"]
    total, parts = sum(trunk.flops for trunk in grid), defaultdict(list)
    for number, trunk in sorted(enumerate(grid), key=lambda numbered: -numbered[1].flops):
        # The fewest devices that are its share of the whole: with fewer it would be the last to end.
        enough = (shape for shape in choices[trunk] if shape.devices * total >= whole.devices * trunk.flops)
        parts[next(enough, choices[trunk][-1])].append(str(number))
    rest = (choices[trunk][-1] for trunk in order.trunks if trunk.role != "fit")
    for_probes = Shape(1, min(whole.gpus, 1)) if order.document.get("probes") else NO_GPU
    batches = [
        [Batch("data", NO_GPU, ["data"])],
        [Batch("trunks", shape, numbers) for shape, numbers in parts.items()],
        [Batch("finish", max(rest, default=for_probes), [None])],
    ]
    return list(filter(None, batches))  # a study of later stages alone has no trunks to share out


def _whole(hardware: Hardware, per_node: int) -> Shape:
    devices = hardware.devices or per_node
    if not per_node:
        return NO_GPU
    if devices > per_node and devices % per_node:
        raise UserError(f"{devices} devices are no whole number of nodes with {per_node} GPUs each.")
    return Shape(max(devices // per_node, 1), min(devices, per_node))


def _shapes(trunk: Trunk, hardware: Hardware, whole: Shape) -> list[Shape]:
    """Those that the trunk fits and fills, the smallest first."""
    if whole == NO_GPU:
        return [NO_GPU]

    def sizes(nodes: int) -> list[int]:
        return group_sizes(trunk.program, hardware.machine(nodes * whole.gpus)._replace(hosts=nodes))

    shapes = []
    with suppress(UserError):
        shapes += [Shape(1, gpus) for gpus in sizes(1)]
    for nodes in range(2, whole.nodes + 1):
        with suppress(UserError):
            if nodes * whole.gpus in sizes(nodes):
                shapes.append(Shape(nodes, whole.gpus))
    if not shapes:
        sizes(whole.nodes)  # raises, with the reason why it does not fit
    return shapes or [whole]
