"""Look for cliffs: widths at which an op moves under 60% of the bytes a second that it moves at the aligned one nearby.

Usage: python benches/cliffs.py PROGRAM [FILTER] [--device D] [--elements N] [--json FILE]
PROGRAM is a release build of `kernary`. Exits with 1 if there is a cliff.

An aligned width is held to its fastest neighbour in the same way. Every shape has about the same number of elements.
Most compile a kernel of their own, so a second run is much faster.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LEAST_RATIO = 0.6

# Each aligned width, with its neighbours: odd ones, those that fit only a shorter vector, and one vector more.
Neighbours = dict[int, list[int]]
WIDTHS: Neighbours = {
    8: [1, 2, 3, 4, 7, 9],
    **{width: [width - 1, width + 1, width + 2, width + 8] for width in (64, 128, 768, 1024, 2048, 4096, 8192)},
    **{width: [width - 1, width + 1, width + 8] for width in (2304, 4608, 5120, 9216)},
    **{width: [width - 1, width + 1, width + 8] for width in (16384, 18432, 24576, 32768, 36864)},
    65536: [65528, 65535],
}
VOCABULARIES: Neighbours = {
    32000: [32001],
    49152: [49155],
    50304: [50257],
    131072: [128256, 131073],
    151552: [151643, 151936],
    262144: [256000, 262145],
}
PIXELS: Neighbours = {64: [49, 63, 65, 66], 256: [196, 255, 257], 1024: [784, 1023, 1025, 1026], 4096: [4095, 4097]}
HEAD_DIMS: Neighbours = {64: [66, 68, 72, 80], 128: [96, 126, 130, 132]}
SWEEPS: dict[str, Neighbours] = {
    **{f"{norm}_norm.{way}": WIDTHS for norm in ("rms", "layer") for way in ("fwd", "fwd+bwd")},
    **{f"{op}.{way}": WIDTHS for op in ("add_rms_norm", "add_layer_norm", "swiglu.halves") for way in ("fwd", "bwd")},
    "swiglu.fwd+bwd": WIDTHS,
    **{f"geglu.{way}": {width: WIDTHS[width] for width in (8, 128, 4096)} for way in ("fwd", "bwd")},
    **{f"embedding.{way}": {width: WIDTHS[width] for width in (768, 4096)} for way in ("fwd", "bwd")},
    **{f"group_norm.{way}": PIXELS for way in ("fwd", "bwd")},
    **{f"{op}.fwd": HEAD_DIMS for op in ("rope", "rope.interleaved")},
    **{f"softmax.{way}": WIDTHS | VOCABULARIES for way in ("fwd", "bwd")},
    **{f"{loss}.loss+grad": VOCABULARIES for loss in ("cross_entropy", "kl_div", "jsd")},
}


def shape(op: str, width: int, elements: int) -> str:
    def count(inner: int) -> int:
        return max(elements // (inner * width), 1)

    if op.startswith("embedding"):
        return f"{count(1)}x{width}x{count(1)}"
    if op.startswith("group_norm"):
        return f"{count(320)}x320x{width}x32"
    if op.startswith("rope"):
        return f"b1s{count(32 + 8)}q32k8d{width}"
    return f"{count(1)}x{width}"


def sweep(program: Path, device: str, op: str, elements: int) -> dict[int, dict[str, Any]]:
    """The benchmark's row for each width."""
    widths = sorted({width for aligned, others in SWEEPS[op].items() for width in (aligned, *others)})
    shapes = {shape(op, width, elements): width for width in widths}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = ["--device", device, "--shape", ",".join(shapes), "--json", str(report), f"^{re.escape(op)} "]
        done = subprocess.run([program.resolve(), "bench", *options], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{op} could not be timed:\n{done.stdout}{done.stderr}")
        rows = {shapes[row["shape"]]: row for row in json.loads(report.read_text())["rows"] if row["op"] == op}
    if skipped := [width for width in widths if width not in rows]:
        sys.exit(f"{op} was not timed at the widths {skipped}:\n{done.stdout}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("filter", nargs="?", default="", help="the start of the names of the ops to time")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--elements", type=int, default=1 << 26, help="of each tensor")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    args = parser.parse_intermixed_args()
    if not (ops := [op for op in SWEEPS if op.startswith(args.filter)]):
        parser.error(f"no op starts with {args.filter!r}: {', '.join(SWEEPS)}")
    if not args.program.is_file():
        parser.error(f"PROGRAM must be a file, got {args.program}")
    if args.elements < 1:
        parser.error(f"--elements must be at least 1, got {args.elements}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json must be in a folder that exists, got {args.json}")

    timed, cliffs = [], 0
    for op in ops:
        rows = sweep(args.program, args.device, op, args.elements)
        speed = {width: row["bytes"] / row["us"] for width, row in rows.items()}
        ratios = {width: speed[width] / speed[aligned] for aligned, others in SWEEPS[op].items() for width in others}
        for aligned, others in SWEEPS[op].items():
            ratios[aligned] = speed[aligned] / max(speed[width] for width in others)
        worst = min(ratios, key=ratios.__getitem__)
        print(f"{op:28} worst {ratios[worst]:4.0%} at width {worst}", flush=True)
        for width in (width for width, ratio in ratios.items() if ratio < LEAST_RATIO):
            print(f"  CLIFF at width {width}: {ratios[width]:.0%}, in {' and '.join(rows[width]['kernels'])}")
            cliffs += 1
        timed += [{**row, "of_neighbour": ratios.get(width)} for width, row in rows.items()]
        if args.json:
            args.json.write_text(json.dumps({"version": 1, "rows": timed}, indent=1) + "\n")
    print(f"{cliffs} cliffs in {len(timed)} shapes")
    sys.exit(cliffs > 0)


if __name__ == "__main__":
    main()
