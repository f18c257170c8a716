"""The same study at toy size: the real corpus, variants, optimizers and mesh, on tiny models."""

import math
from collections.abc import Callable
from dataclasses import replace

from experiments.grid import Point
from experiments.study import Size, Study, Variant
from scaling.config import BY_RULE
from scaling.data.config import PYTHON_SOURCE, TFDS_PREFIX, CorpusConfig, TokenizerConfig
from scaling.data.shard import MissingDataSet
from scaling.data.sources import find_shards
from scaling.data.tokenizers import KINDS
from scaling.train.layout import FAST_LINKED_DEVICES, Machine, MeshConfig, mesh_shapes

CONTEXT, ROWS = 16, 32
VOCAB_SIZE, VOCAB_STEP = 384, 16
WIDTHS, STEPS = (8, 16, 24), (30, 60, 120)  # nine runs: few, but enough to fit a law and forecast
CHECK_WIDTH, CHECK_STEPS = 32, (120, 240)
FULL_VARIANTS = 2
TEXT_BYTES, EVALUATION_BYTES = 2_000_000, 20_000
PROBLEMS = ROWS * max(CHECK_STEPS)
THOUGHT_PROBLEMS, SAMPLES = 16, 4


def shrink(study: Study, points: list[Point], machine: Machine, say: Callable[[str], None]) -> Study:
    """`points` are the real runs. Their meshes must suit the planned hardware, or else this machine."""
    planned = study.hardware.devices or 0
    for point in points:
        mesh_shapes(
            point.run.recipe,
            point.execution.mesh,
            study.hardware.machine(planned) if planned > machine.devices else machine,
        )
    if any(point.execution.mesh.least_devices > machine.devices for point in points):
        say(f"execution.mesh needs more than the {machine.devices} device(s) here, so it is not rehearsed.")
    corpora = dict.fromkeys(variant.settings.corpus for variant in study.variants)
    corpora = {corpus: _some_of(corpus, say) for corpus in corpora}
    tokenizers = _toy_tokenizers([variant.settings.tokenizer for variant in study.variants])
    variants = [
        _toy_variant(variant, corpora[variant.settings.corpus], tokenizer, machine)
        for variant, tokenizer in zip(study.variants, tokenizers, strict=True)
    ]
    if len(variants) > FULL_VARIANTS:  # compiling takes most of the time, so the rest keep one size each
        variants[1:] = [
            replace(variant, fit=variant.fit[-1:], check=(), settings=variant.settings.replace(rate_check=()))
            for variant in variants[1:]
        ]
    return replace(study, variants=tuple(variants))


def _some_of(corpus: CorpusConfig, say: Callable[[str], None]) -> CorpusConfig:
    if corpus.source.startswith(TFDS_PREFIX):
        try:
            find_shards(corpus)
        except MissingDataSet as error:  # a laptop rarely holds the cluster's data set
            say(f"{error} This rehearsal reads Python source instead, so it does not test that corpus.")
            corpus = CorpusConfig(source=PYTHON_SOURCE)
    evaluation_bytes = min(corpus.evaluation_bytes, EVALUATION_BYTES)
    return corpus.replace(
        max_bytes=min(corpus.max_bytes or TEXT_BYTES, TEXT_BYTES), evaluation_bytes=evaluation_bytes
    )


def _toy_tokenizers(tokenizers: list[TokenizerConfig]) -> list[TokenizerConfig]:
    """Vocabularies that differ in size still do, or their variants would come to the same runs."""

    def toy(real: TokenizerConfig) -> TokenizerConfig:
        smaller = {other.size for other in tokenizers if other.kind == real.kind and other.size < real.size}
        size = max(VOCAB_SIZE, KINDS[real.kind].least_size) + VOCAB_STEP * len(smaller)
        return real.replace(vocab_size=min(real.size, size), sample_bytes=min(real.sample_bytes, TEXT_BYTES))

    return list(map(toy, tokenizers))


def _toy_variant(
    variant: Variant, corpus: CorpusConfig, tokenizer: TokenizerConfig, machine: Machine
) -> Variant:
    settings = variant.settings
    task = settings.task and settings.task.replace(
        training_problems=min(settings.task.training_problems, PROBLEMS)
    )
    think = settings.think and settings.think.replace(
        problems=min(settings.think.problems or THOUGHT_PROBLEMS, THOUGHT_PROBLEMS),
        samples=min(settings.think.samples, SAMPLES),
        search_widths=tuple(min(width, SAMPLES) for width in settings.think.search_widths),
    )
    context = task.context_needed() if task else CONTEXT
    stand_ins = zip(
        (variant.fit[0], variant.fit[len(variant.fit) // 2], variant.fit[-1]), WIDTHS, strict=True
    )
    return Variant(
        variant.name,
        settings.replace(
            corpus=corpus, tokenizer=tokenizer, task=task, think=think, seeds=settings.seeds[:2]
        ),
        fit=tuple(_toy_size(size, width, context, STEPS, machine) for size, width in stand_ins),
        check=tuple(
            _toy_size(size, CHECK_WIDTH, context, CHECK_STEPS, machine) for size in variant.check[:1]
        ),
    )


def _toy_size(size: Size, width: int, context: int, steps: tuple[int, ...], machine: Machine) -> Size:
    mesh = size.execution.mesh if size.execution.mesh.least_devices <= machine.devices else MeshConfig()
    if width == WIDTHS[-1] and mesh == MeshConfig():  # toys would otherwise each get one device
        mesh = MeshConfig(fsdp=math.gcd(machine.devices, FAST_LINKED_DEVICES))
    kv_heads = math.lcm(2, mesh.tensor)
    heads = kv_heads if size.model.kv_heads in (BY_RULE, size.model.heads) else 2 * kv_heads
    batch = context * math.lcm(ROWS, mesh.least_devices // mesh.tensor)
    shape = {
        "width": width,
        "depth": 2 if size.model.shared_layers else 1,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": 8,
        "ffn": width * kv_heads,
    }
    return size.replace(
        size=None,
        tokens=tuple(batch * count for count in steps),
        tokens_per_param=(),
        flops=(),
        execution=size.execution.replace(mesh=mesh),
        model=size.model.replace(context=context, **shape),
        training=size.training.replace(batch_tokens=batch, warmup_tokens=5 * batch, cooldown=0.2),
    )
