"""The host's time for one eager call, kernary against Liger, on an NVIDIA GPU.

Usage: python host_time.py [OUT.json]     Needs kernary's wheel and liger-kernel. Fails if kernary is slower anywhere.

The tensors are so small that the GPU keeps up, and the clock stops before it is waited for. Each figure is the median
over rounds that alternate between the two. A backward pass is timed with its forward pass, and includes autograd's own.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from kernary import functional as kernary
from liger_kernel.transformers import functional as liger

ROUNDS, CALLS = 15, 50
Call = Callable[[], Any]


def leaf(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def pairs() -> dict[str, tuple[list[Any], Call, Call]]:
    """For each op: the tensors that get gradients, kernary's call and Liger's."""
    x, other, weight, bias, head = leaf(16, 512), leaf(16, 512), leaf(512), leaf(512), leaf(512, 512)
    q, k = leaf(1, 16, 8, 64).transpose(1, 2), leaf(1, 16, 2, 64).transpose(1, 2)
    table, labels = leaf(1, 16, 64).detach(), torch.randint(512, (16,), device="cuda")
    return {
        "rms_norm": ([x, weight], lambda: kernary.rms_norm(x, weight), lambda: liger.liger_rms_norm(x, weight, 1e-6)),
        "add_rms_norm": (
            [x, other, weight],
            lambda: kernary.add_rms_norm(x, other, weight),
            lambda: liger.liger_fused_add_rms_norm(x, other, weight, 1e-6),
        ),
        "layer_norm": (
            [x, weight, bias],
            lambda: kernary.layer_norm(x, weight, bias),
            lambda: liger.liger_layer_norm(x, weight, bias, 1e-5),
        ),
        "swiglu": ([x, other], lambda: kernary.swiglu(x, other), lambda: liger.liger_swiglu(x, other)),
        "geglu": ([x, other], lambda: kernary.geglu(x, other, approximate="tanh"), lambda: liger.liger_geglu(x, other)),
        "rope": ([q, k], lambda: kernary.rope(q, k, table, table), lambda: liger.liger_rope(q, k, table, table)),
        "softmax": ([x], lambda: kernary.softmax(x), lambda: liger.liger_softmax(x)),
        "cross_entropy": ([x], lambda: kernary.cross_entropy(x, labels), lambda: liger.liger_cross_entropy(x, labels)),
        "linear_cross_entropy": (
            [x, head],
            lambda: kernary.linear_cross_entropy(x, head, labels),
            lambda: liger.liger_fused_linear_cross_entropy(x, head, labels),
        ),
    }


def with_backward(forward: Call, leaves: list[Any]) -> Call:
    first = forward()
    upstream = [torch.randn_like(y) for y in (first if isinstance(first, tuple) else [first])]
    return lambda: torch.autograd.grad(forward(), leaves, upstream)


def microseconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def main() -> None:
    rows: list[dict[str, Any]] = []
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: µs a call, kernary and Liger")
    for op, (leaves, *forwards) in pairs().items():
        for passes, calls in (("forward", forwards), ("both", [with_backward(call, leaves) for call in forwards])):
            # The first round compiles.
            rounds = [[microseconds(call) for call in calls] for _ in range(ROUNDS + 1)][1:]
            ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
            rows.append({"op": op, "passes": passes, "kernary_us": ours, "liger_us": theirs})
            print(f"{op:22}{passes:9}{ours:8.1f}{theirs:8.1f}", flush=True)
    if len(sys.argv) > 1:
        result = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}
        Path(sys.argv[1]).write_text(json.dumps(result))
    if slower := [f"{row['op']} ({row['passes']})" for row in rows if row["kernary_us"] >= row["liger_us"]]:
        sys.exit(f"kernary is not faster for {', '.join(slower)}")


if __name__ == "__main__":
    main()
