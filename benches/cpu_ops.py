"""Time the ops that are furthest from a copy's rate on the CPU against PyTorch, eager and compiled.

Usage: python benches/cpu_ops.py PROGRAM [PATTERN]     (the pattern is searched for in "OP SHAPE")
PROGRAM is a release build of `kernary`, and torch.compile needs a C++ compiler.

Both sides have one thread, and PyTorch's runs straight after kernary's. `kernary bench` reuses its outputs, so glibc is
told to keep PyTorch's freed memory.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from cpu import EPS, SETS, Function, Side, keep_memory, require_vector_code, side, take_turns

ROUNDS = 3
Sides = Callable[..., dict[str, Side]]


def both_forms(function: Function, *shapes: Sequence[int], dtype: Any = torch.float32) -> dict[str, Side]:
    sets = [[torch.randn(shape, dtype=dtype) for shape in shapes] for _ in range(SETS)]
    return {"torch": side(function, sets), "torch.compile": side(torch.compile(function, dynamic=False), sets)}


def on_rows(function: Function, inputs: str) -> Sides:
    """A letter of `inputs` is a matrix, a weight for each column, or a single number."""

    def sides(rows: int, cols: int) -> dict[str, Side]:
        return both_forms(function, *({"m": (rows, cols), "w": (cols,), "s": (1,)}[kind] for kind in inputs))

    return sides


def backward(function: Function, inputs: str) -> Sides:
    """As kernary's backward ops do, it starts from the inputs, and repeats what it needs of the forward pass."""
    return on_rows(lambda dy, *given: torch.func.vjp(function, *given)[1](dy), "m" + inputs)


def rms(x: Any) -> Any:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return F.layer_norm(x, weight.shape, weight, bias)


def poly_norm(x: Any, w3: Any, w2: Any, w1: Any, bias: Any) -> Any:
    return w3 * rms(x**3) + w2 * rms(x**2) + w1 * rms(x) + bias


def jsd(x: Any, target: Any) -> Any:
    q, p = x.exp(), target.exp()
    log_mixture = (0.5 * (p + q)).log()
    slope = 0.5 * q * (x - log_mixture) / len(x)
    return (slope + 0.5 * p * (target - log_mixture) / len(x)).sum(), slope


def sample(logits: Any) -> Any:
    weights, tokens = logits.softmax(-1).sort(descending=True)
    return tokens.gather(-1, torch.multinomial(weights * (weights.cumsum(-1) - weights < 0.9), 1))


def fp8_quantize(x: Any) -> Any:
    codes = (x / (x.abs().max() / 448)).to(torch.float8_e4m3fn)
    return codes, codes.T.contiguous()


def adamw(tensors: int, length: int) -> dict[str, Side]:
    """PyTorch rounds to the nearest, which spares it kernary's noise."""
    params = [torch.randn(length, dtype=torch.bfloat16) for _ in range(tensors)]
    for param in params:
        param.grad = torch.randn_like(param)
    return {"torch fused": side(torch.optim.AdamW(params, fused=True).step, [()])}


def decode(batch: int, length: int, heads: int, kv_heads: int, dim: int) -> dict[str, Side]:
    cache = (batch, kv_heads, length, dim)
    return both_forms(F.scaled_dot_product_attention, (batch, kv_heads, heads // kv_heads, dim), cache, cache)


ROW_OPS: dict[str, tuple[Function, str]] = {
    "gelu": (lambda x: F.gelu(x), "m"),
    "gated_activation": (lambda gate, up: F.silu(gate) * up, "mm"),
    "dyt": (lambda x, alpha, weight, bias: torch.tanh(alpha * x) * weight + bias, "msww"),
    "poly_norm": (poly_norm, "mssss"),
    "gated_rms_norm": (lambda x, gate, weight: rms(x * F.silu(gate)) * weight, "mmw"),
}
WIDE, NARROW = "2048x4096", "1000000x4"
PROBLEMS: list[tuple[str, str, Sides]] = [
    *((f"{op}.fwd", WIDE, on_rows(*form)) for op, form in ROW_OPS.items()),
    *((f"{op}.bwd", WIDE, backward(*form)) for op, form in ROW_OPS.items()),
    ("rms_norm.fwd", NARROW, on_rows(lambda x, weight: rms(x) * weight, "mw")),
    *(("layer_norm.fwd", shape, on_rows(layer_norm, "mww")) for shape in ("4000000x1", NARROW, "32768x128")),
    ("jsd.loss+grad", "256x32000", on_rows(jsd, "mm")),
    ("fp8_quantize", WIDE, on_rows(fp8_quantize, "m")),
    ("sample.top_p", "1x128256", on_rows(sample, "m")),
    ("top_k.50", "1x128256", on_rows(lambda x: x.topk(50), "m")),
    *(("adamw.bf16", shape, adamw) for shape in ("30x1000000", "2000x4096")),
    ("cached_attention", "1x4096x8x2x64", decode),
    ("linear.f16", "m16n8192k8192", lambda m, n, k: both_forms(F.linear, (m, k), (n, k), dtype=torch.float16)),
]


def kernary_row(program: str, op: str, shape: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [program, "bench", "--device", "cpu", f"^{re.escape(op)} ", "--shape", shape, "--json", str(report)]
        subprocess.run(command, check=True, capture_output=True, env={**os.environ, "RAYON_NUM_THREADS": "1"})
        return next(row for row in json.loads(report.read_text())["rows"] if row["op"] == op)


def main() -> None:
    if len(sys.argv) not in (2, 3) or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    keep_memory()
    require_vector_code()
    torch.set_num_threads(1)
    search = partial(re.search, sys.argv[2] if sys.argv[2:] else "")
    for op, shape, sides in (problem for problem in PROBLEMS if search(" ".join(problem[:2]))):
        torch.compiler.reset()
        row = kernary_row(sys.argv[1], op, shape)
        times = take_turns(sides(*map(int, re.findall(r"\d+", shape))), ROUNDS)
        ours, rival = row["us"] / 1e6, min(times, key=times.__getitem__)
        figures = f"{ours * 1e3:8.2f} ms, {row['share']:4.0%} of {row['limit']}, {times[rival] / ours:5.2f}x {rival}"
        print(f"{op:22} {shape:14} {figures}", flush=True)


if __name__ == "__main__":
    main()
