"""Time kernary at shapes drawn from real models, so that tuning to a list of shapes gains nothing.

Usage: python drawn.py KERNARY OUT.json [--seed N] [GROUP ...]     (default: every group, and a fresh seed)

A target on these rows must hold for any seed. A product's rival is cuBLAS in f16, through `linear.f16`. A row op's
is the time that its least traffic takes at the rate of a copy.
"""

import argparse
import json
import math
import random
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Bench = Callable[..., list[Row]]
# Hidden width, the MLP's width, the width of keys, vocabulary.
MODELS = (
    (896, 4864, 128, 151936), (1024, 3072, 1024, 151936), (1152, 6912, 256, 262144), (1536, 8960, 256, 151936),
    (2048, 8192, 512, 49155), (2304, 9216, 1024, 256000), (2560, 9728, 1024, 151936), (2880, 2880, 512, 201088),
    (3072, 8192, 3072, 32064), (3584, 18944, 512, 152064), (3840, 15360, 2048, 262208), (4096, 11008, 4096, 32000),
    (4096, 12800, 1024, 49159), (5120, 17920, 1280, 100352), (5120, 27648, 1024, 152064), (5376, 21504, 2048, 262208),
    (6144, 16384, 1024, 32768), (7168, 18432, 1536, 129280), (8192, 29568, 1024, 152064),
)  # fmt: skip
BANDS = {"1-32": (1, 32), "33-256": (33, 256), "257-8192": (257, 8192)}
DRAWS = 10
FP6 = "fp6_gemm.mx.e2m3"  # What `quantize` stores by default.


def between(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def products(draw: random.Random, low: int, high: int) -> list[str]:
    shapes: dict[tuple[int, int], str] = {}
    while len(shapes) < DRAWS:
        hidden, inner, keys, _ = draw.choice(MODELS)
        n, k = draw.choice(((hidden, hidden), (hidden + 2 * keys, hidden), (inner, hidden), (hidden, inner)))
        shapes[n, k] = f"m{between(draw, low, high)}n{n}k{k}"
    return list(shapes.values())


def against_f16(bench: Bench, name: str, op: str, shapes: list[str], policy: str = "") -> Iterator[Row]:
    for row in bench((op, "linear.f16"), shapes, policy):
        if row["op"] != op and row["kernels"] != ["gemm/cublaslt"]:
            raise RuntimeError(f"the rival must be cuBLAS, but is {row['kernels']}")
        yield row | {"op": name, "peer": "kernary" if row["op"] == op else "cublas-f16"}


def fp6(bench: Bench, draw: random.Random) -> Iterator[Row]:
    for band, rows in BANDS.items():
        yield from against_f16(bench, f"drawn.fp6.{band}", FP6, products(draw, *rows))


def fp6_mma(bench: Bench, draw: random.Random) -> Iterator[Row]:
    """The kernels that every NVIDIA card before and after Hopper gets."""
    policy = 'version = 1\n[cuda]\nforbid = ["*/wgmma*"]\n'
    for band, rows in BANDS.items():
        yield from against_f16(bench, f"drawn.fp6_mma.{band}", FP6, products(draw, *rows), policy)


def fp6_a8(bench: Bench, draw: random.Random) -> Iterator[Row]:
    """With activations rounded to 8 bits, the rounding included."""
    yield from against_f16(bench, "drawn.fp6_a8", f"{FP6}.a8", products(draw, 1024, 8192))


def rows(bench: Bench, draw: random.Random) -> Iterator[Row]:
    shapes: dict[str, Callable[[int, int, int, int], str]] = {
        "rms_norm.fwd+bwd": lambda tokens, hidden, inner, vocab: f"{tokens}x{hidden}",
        "layer_norm.fwd+bwd": lambda tokens, hidden, inner, vocab: f"{tokens}x{hidden}",
        "add_rms_norm.bwd": lambda tokens, hidden, inner, vocab: f"{tokens}x{hidden}",
        "swiglu.fwd+bwd": lambda tokens, hidden, inner, vocab: f"{tokens}x{inner}",
        "cross_entropy.loss+grad": lambda tokens, hidden, inner, vocab: f"{tokens // 8}x{vocab}",
        "embedding.bwd": lambda tokens, hidden, inner, vocab: f"{tokens * 4}x{hidden}x{vocab}",
    }
    for op, shape in shapes.items():
        drawn = [shape(between(draw, 4096, 32768), h, i, v) for h, i, _, v in draw.sample(MODELS, 4)]
        for row in bench((op,), drawn):
            named = {"op": "drawn.rows", "shape": f"{op} {row['shape']}"}
            yield row | named
            yield named | {"peer": "copy", "us": row["us"] * row["share"]}


GROUPS = {group.__name__: group for group in (fp6, fp6_mma, fp6_a8, rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernary")
    parser.add_argument("out", type=Path)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    args = parser.parse_intermixed_args()
    run: dict[str, Any] = {"seed": args.seed, "rows": []}

    def bench(ops: tuple[str, ...], shapes: list[str], policy: str = "") -> list[Row]:
        with tempfile.TemporaryDirectory() as folder:
            result, policy_file = Path(folder, "rows.json"), Path(folder, "policy.toml")
            policy_file.write_text(policy or "version = 1\n")
            pattern = "^(" + "|".join(ops).replace("+", r"\+") + ") "
            options = ["--shape", ",".join(shapes), "--json", str(result), "--policy", str(policy_file)]
            subprocess.run([args.kernary, "bench", "--device", "cuda", pattern, *options], check=True)
            timed = json.loads(result.read_text())
        run["device"] = timed["device"]
        return [row for row in timed["rows"] if row["op"] in ops]

    for name in args.groups:
        run["rows"] += GROUPS[name](bench, random.Random(f"{args.seed} {name}"))
        args.out.write_text(json.dumps(run))


if __name__ == "__main__":
    main()
