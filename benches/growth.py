"""Check that time and scratch grow no faster than the job, from a usual size to one with ten times the tokens.

Usage: python benches/growth.py PROGRAM [--device D] [--tokens N] [--json FILE]
PROGRAM is a release build of `kernary`. Exits with 1 if either grows more than a quarter faster than the job.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FACTOR, SLACK = 10, 1.25
# Less scratch than this counts as this much, since a small problem may need none.
LEAST_MIB = 32
EXPERTS = "{}x1024x512x32x4"
# Each op's shape for some tokens, and the power of their number that its work grows with.
JOBS = {
    "attention.fwd+bwd": ("1x{}x16x4x128", 2),
    "cached_attention": ("16x{}x32x8x128", 1),
    "embedding.bwd": ("{}x1024x8192", 1),
    "expert_routing": (EXPERTS, 1),
    "fp6_experts": (EXPERTS, 1),
    "fp6_gemm.mx.e2m3": ("m{}n4096k4096", 1),
    "fp6_gemm.mx.e2m3.a8": ("m{}n4096k4096", 1),
    "fp8_quantize": ("{}x4096", 1),
    "gated_activation.bwd": ("{}x4096", 1),
    "gated_rms_norm.bwd": ("{}x4096", 1),
    "linear_cross_entropy.loss+grad": ("{}x1024x8192", 1),
    "linear_jsd.loss+grad": ("{}x1024x8192", 1),
    "linear_log_probs.bwd": ("{}x1024x8192", 1),
    "moe.fwd+bwd": (EXPERTS, 1),
    "sample.top_p": ("{}x4096", 1),
    "top_k.50": ("{}x4096", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    shapes = {op: [form.format(args.tokens * each) for each in (1, FACTOR)] for op, (form, _) in JOBS.items()}
    pattern = "|".join(f"^{re.escape(op)} {shape}$" for op, both in shapes.items() for shape in both)
    listed = ",".join(sorted({shape for both in shapes.values() for shape in both}))
    with tempfile.TemporaryDirectory() as folder:
        result = args.json or Path(folder, "rows.json")
        options = ["--device", args.device, "--shape", listed, "--json", str(result)]
        subprocess.run([args.program, "bench", pattern, *options], check=True, stdout=subprocess.DEVNULL)
        rows = {(row["op"], row["shape"]): row for row in json.loads(result.read_text())["rows"]}

    worst = 0.0
    for op, (_, power) in JOBS.items():
        usual, large = (rows[op, shape] for shape in shapes[op])
        time, scratch = large["us"] / usual["us"], large["scratch_mib"] / max(usual["scratch_mib"], LEAST_MIB)
        print(f"{op:32} work {FACTOR**power:3}x, time {time:5.1f}x, scratch {scratch:4.1f}x")
        worst = max(worst, time / FACTOR**power, scratch / FACTOR)
    sys.exit(worst > SLACK)


if __name__ == "__main__":
    main()
