"""Wall time of the demo, as whole processes: python -m benchmarks.demo [SEED ...]

With seeds it also runs the full demo at each and prints forecast beside result. The first starts from an
empty cache, and the others from the cache that `plan --measure` filled.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(label: str, *arguments: object, cache: Path) -> str:
    command = [str(Path(sys.executable).with_name("scaling")), *map(str, arguments)]
    environment = os.environ | {"SCALING_CACHE": str(cache)}
    started = time.perf_counter()
    output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    print(f"{label:32} {time.perf_counter() - started:6.1f} s", flush=True)
    return output


def main(folder: Path, seeds: list[str]) -> None:
    cache = folder / "cache"
    for state in ("cold", "warm"):
        timed(
            f"rehearse the demo, {state} cache",
            "sweep",
            "demo",
            "--rehearse",
            "--out",
            folder / state,
            cache=cache,
        )
    if seeds:
        planned = json.loads(timed("plan demo --measure", "plan", "demo", "--measure", "--json", cache=cache))
        print(f"  {3600 * planned['hours']:.0f} s and {planned['runs'][-1]['memory_bytes'] / 1e6:.1f} MB")
    for seed in seeds:
        demo = ("sweep", "demo", "--out", folder / seed, "--set", f"seeds=[{seed}]", "--json")
        own_cache = folder / "empty" if seed == seeds[0] else cache
        check = json.loads(timed(f"demo, seed {seed}", *demo, cache=own_cache))["runs"][-1]
        print(
            "  forecast {forecast:.4f} ({forecast_low:.4f} to {forecast_high:.4f}), result {loss:.4f}".format(
                **check
            )
        )
        print(f"  {check['memory_bytes'] / 1e6:.1f} MB")
        timed("  the same again", *demo, cache=cache)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
