"""Time kernary against PyTorch, candle and timm on the CPU, and hold the ratios against the targets.

Usage: python benches/cpu.py [FILTER] [--threads N] [--rounds N] [--json FILE] [--program FILE] [--keep-memory]
Needs torch, timm, cargo, and a C++ compiler for torch.compile. Exits with 1 if a target is missed.

The sides of a problem take turns, round after round, with the same threads and environment. Every call makes its
outputs and frees them, and inputs rotate past the caches. A figure is the median of a side's calls. A ratio is that of
the fastest rival over kernary's. If kernary's wheel is installed, it is timed under PyTorch too, with no target.

kernary reuses the memory of freed tensors, where glibc returns large blocks and has them faulted in again.
--keep-memory tells glibc to keep them, in huge pages, on every side, which spares the rivals that cost.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch._inductor.cpu_vec_isa import pick_vec_isa

SETS = 4  # As in the example cpu_timings.
EPS = 1e-6
TURN_SECONDS = 0.1
# Idle OpenMP threads spin for up to 0.2 s, and would take cores from the next side.
PAUSE_SECONDS = 0.25
WARM_UP_CALLS = 3
# Without the last two, small cached chunks keep aligned blocks from being reused.
KEEP_MEMORY = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", "mmap_max=0", f"trim_threshold={1 << 40}", "tcache_count=0", "mxfast=0")
)
FRONTEND = "kernary under torch"

Function = Callable[..., Any]
Side = Callable[[], float]  # Makes one call, and returns its seconds.


def side(function: Function, sets: Sequence[Sequence[Any]]) -> Side:
    arguments = itertools.cycle(sets)

    def call() -> float:
        start = time.perf_counter()
        function(*next(arguments))
        return time.perf_counter() - start

    return call


def with_gradients(name: str, function: Function, sets: Sequence[Sequence[Any]], **options: Any) -> dict[str, Side]:
    """Each set is the function's arguments and then the gradient of its result."""

    def gradients(form: Function, *tensors: Any) -> Any:
        *inputs, dy = tensors
        return torch.autograd.grad(form(*inputs), [tensor for tensor in inputs if tensor.requires_grad], dy)

    forms = {"torch": function, "torch.compile": torch.compile(function, dynamic=False)}
    if importlib.util.find_spec("kernary"):
        forms[FRONTEND] = partial(getattr(importlib.import_module("kernary.functional"), name), **options)
    return {peer: side(partial(gradients, form), sets) for peer, form in forms.items()}


def variable(*shape: int) -> Any:
    return torch.randn(shape, requires_grad=True)


def rms_norm(rows: int, cols: int) -> dict[str, Side]:
    weight = variable(cols)
    sets = [(variable(rows, cols), weight, torch.randn(rows, cols)) for _ in range(SETS)]
    return with_gradients("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, EPS), sets, eps=EPS)


def layer_norm(rows: int, cols: int) -> dict[str, Side]:
    weight, bias = variable(cols), variable(cols)
    sets = [(variable(rows, cols), weight, bias, torch.randn(rows, cols)) for _ in range(SETS)]
    return with_gradients("layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS), sets, eps=EPS)


def cross_entropy(rows: int, classes: int) -> dict[str, Side]:
    sets = [(variable(rows, classes), torch.randint(classes, (rows,)), None) for _ in range(SETS)]
    return with_gradients("cross_entropy", lambda logits, labels: F.cross_entropy(logits, labels), sets)


def lamb(*lens: int) -> dict[str, Side]:
    from timm.optim import Lamb

    params = [variable(length) for length in lens]
    for param in params:
        param.grad = torch.randn_like(param)
    forms = {"timm": Lamb(params, foreach=False), "timm foreach": Lamb(params, foreach=True)}
    if importlib.util.find_spec("kernary"):
        forms[FRONTEND] = importlib.import_module("kernary.optim").FusedLamb(params, preset="timm")
    return {peer: side(optimizer.step, [()]) for peer, optimizer in forms.items()}


def bf16_product(m: int, n: int, k: int) -> dict[str, Side]:
    x, weight = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16()
    sets = [(x, weight.clone()) for _ in range(SETS)]
    return {
        "torch": side(F.linear, sets),
        "torch.mv": side(lambda x, w: [torch.mv(w, row) for row in x], sets),
        "torch.compile": side(torch.compile(lambda x, w: F.linear(x, w), dynamic=False), sets),
    }


def small_gpt() -> list[int]:
    """GPT-2 with 6 layers of width 384: 30.3 million parameters in 76 tensors, two thirds of them in the embedding."""
    h = 384
    layer = [h, h, 3 * h * h, 3 * h, h * h, h, h, h, 4 * h * h, 4 * h, 4 * h * h, h]
    return [50257 * h, 1024 * h, *layer * 6, h, h]


class Problem(NamedTuple):
    op: str
    sizes: Sequence[int]
    target: float
    python_sides: Callable[..., dict[str, Side]]
    rust_sides: Sequence[str] = ("kernary", "candle")
    name: str = ""

    @property
    def shape(self) -> str:
        return self.name or "x".join(map(str, self.sizes))


PROBLEMS = (
    Problem("rms_norm.fwd+bwd", (2048, 4096), 1.5, rms_norm),
    Problem("layer_norm.fwd+bwd", (2048, 4096), 1.5, layer_norm),
    Problem("cross_entropy.loss+grad", (512, 32000), 1.5, cross_entropy),
    Problem("lamb", small_gpt(), 2.0, lamb, ["kernary"], "gpt-30m"),
    Problem("fp6_gemm", (1, 8192, 8192), 1.5, bf16_product, ["kernary"]),
)


def build_program() -> Path:
    command = ["cargo", "build", "--release", "-p", "kernary-candle", "--example", "cpu_timings"]
    command.append("--message-format=json-render-diagnostics")
    built = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=False)
    if built.returncode != 0:
        sys.exit("cargo could not build the example cpu_timings")
    messages = map(json.loads, built.stdout.splitlines())
    return Path(next(message["executable"] for message in messages if message.get("executable")))


@contextmanager
def rust_side(program: Path, threads: int, peer: str, problem: Problem) -> Iterator[Side]:
    """Each has a process of its own, so that none inherits another's heap."""
    environment = {**os.environ, "RAYON_NUM_THREADS": str(threads)}
    request = f"{peer} {problem.op} {'x'.join(map(str, problem.sizes))}"
    pipe = subprocess.PIPE
    with subprocess.Popen([program.resolve()], stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def call() -> float:
            assert process.stdin and process.stdout
            print(request, file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit(f"{program} failed on {peer}'s {problem.op}"))

        yield call


def take_turns(sides: dict[str, Side], rounds: int) -> dict[str, float]:
    """The median seconds of each side."""
    times: dict[str, list[float]] = {peer: [] for peer in sides}
    for call in [*sides.values()] * WARM_UP_CALLS:
        call()
    for _, (peer, call) in itertools.product(range(rounds), sides.items()):
        time.sleep(PAUSE_SECONDS)
        # A short call would otherwise be charged for waking the threads.
        first = call()
        turn = [first] if first > 2 * TURN_SECONDS else []
        while sum(turn) < TURN_SECONDS:
            turn.append(call())
        times[peer] += turn
    return {peer: statistics.median(found) for peer, found in times.items()}


def require_vector_code() -> None:
    """If its trial build fails, torch.compile silently emits scalar code, which is no fair rival."""
    if not pick_vec_isa():
        sys.exit("torch.compile cannot build vector code here; with conda's torch, put its libsleef.so in LD_PRELOAD")


def keeps_memory() -> bool:
    return KEEP_MEMORY in os.environ.get("GLIBC_TUNABLES", "")


def keep_memory() -> None:
    """Starts this script again if it must, since glibc reads its settings only when a process starts."""
    if keeps_memory():
        return
    if platform.libc_ver()[0] != "glibc":
        sys.exit("keeping freed memory needs glibc, which this Python does not use")
    tunables = f"{os.environ.get('GLIBC_TUNABLES', '')}:{KEEP_MEMORY}".lstrip(":")
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, "GLIBC_TUNABLES": tunables})


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filter", nargs="?", default="", help="part of the names of the ops to time")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--json", type=Path, help="where to write the figures")
    parser.add_argument("--program", type=Path, help="a release build of the example cpu_timings, to skip cargo")
    parser.add_argument("--keep-memory", action="store_true", help="tune glibc's allocator for every side")
    args = parser.parse_args()
    if not (problems := [problem for problem in PROBLEMS if args.filter in problem.op]):
        parser.error(f"no op has {args.filter!r} in its name: {', '.join(problem.op for problem in PROBLEMS)}")
    if args.program and not args.program.is_file():
        parser.error(f"--program must be a file, got {args.program}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json must be in a folder that exists, got {args.json}")
    if os.environ.get("KERNARY_POLICY"):
        parser.error("KERNARY_POLICY is set, and could give kernary other threads than its rivals")

    if args.keep_memory:
        keep_memory()
    require_vector_code()

    program = args.program or build_program()
    torch.set_num_threads(args.threads)
    versions = {package: importlib.metadata.version(package) for package in ("torch", "timm")}
    report: dict[str, Any] = {"version": 1, "device": processor(), "threads": args.threads, **versions}
    report["malloc"] = "keeps memory" if keeps_memory() else "stock"
    print(", ".join(f"{key} {value}" for key, value in report.items() if key != "version"), flush=True)
    report |= {"rows": [], "targets": []}
    for problem in problems:
        with ExitStack() as stack:
            start = partial(rust_side, program, args.threads, problem=problem)
            sides = {peer: stack.enter_context(start(peer)) for peer in problem.rust_sides}
            times = take_turns(sides | problem.python_sides(*problem.sizes), args.rounds)
        rival = min((peer for peer in times if not peer.startswith("kernary")), key=times.__getitem__)
        ratio = times[rival] / times["kernary"]
        met = ratio >= problem.target
        key = {"op": problem.op, "shape": problem.shape}
        report["rows"] += [{**key, "peer": peer, "us": round(seconds * 1e6, 1)} for peer, seconds in times.items()]
        report["targets"].append({**key, "rival": rival, "ratio": ratio, "target": problem.target, "met": met})
        verdict = "met" if met else "SHORT"
        print(f"{problem.op} {problem.shape}: {ratio:.2f}x {rival}, of {problem.target}x: {verdict}")
        print(*(f"  {peer:20} {seconds * 1e3:8.2f} ms" for peer, seconds in times.items()), sep="\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    sys.exit(not all(target["met"] for target in report["targets"]))


if __name__ == "__main__":
    main()
