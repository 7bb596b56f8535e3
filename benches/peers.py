"""Time the peers on an NVIDIA GPU: PyTorch, torch.compile, Liger, Cut Cross-Entropy, DeepSpeed, Humming.

Usage: python peers.py OUT.json [GROUP ...]     (groups: the keys of GROUPS; default all)
Needs torch, timm, transformers and nvcc, and from PyPI liger-kernel, cut-cross-entropy,
humming-kernels and deepspeed. The granite group also needs kernary's wheel.

Each figure is the median of 9 replays of a CUDA graph that rotates over input sets larger
than the L2 cache. A peer that cannot be captured is timed with events and marked "events".
"""

import ctypes
import gc
import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

BF16 = torch.bfloat16
ROTATE_BYTES = 400e6
REST_SECONDS = 0.2  # Until the power limit no longer holds down the clock, after the problem before.
FP6_WEIGHTS = ((4096, 4096), (14336, 4096), (8192, 8192), (28672, 8192), (8192, 28672))
FP6_BATCHES = (1, 16, 32, 64, 128, 512, 4096)
ROWS: list[dict[str, Any]] = []
BUILDS: dict[str, Future[Any]] = {}
Call = Callable[[], Any]
Function = Callable[..., Any]


def median_us(run: Call, calls_per_run: int) -> float:
    times: list[float] = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls_per_run)
    return statistics.median(times)


def time_calls(calls: list[Call], graph: bool) -> float:
    def run() -> None:
        for call in calls:
            call()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        run()
        torch.cuda.synchronize()
        if not graph:
            return median_us(run, len(calls))
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, stream=stream):
            run()
        captured.replay()
        return median_us(captured.replay, len(calls))


def record(op: str, shape: str, peer: str, calls: list[Call], graph: bool = True, **extra: Any) -> None:
    try:
        torch.cuda.synchronize()
        time.sleep(REST_SECONDS)
        us = time_calls(calls, graph)
    except Exception as error:
        print(f"{op} {shape} {peer} FAILED: {str(error)[:160]}", flush=True)
        return
    timing = "graph" if graph else "events"
    ROWS.append({"op": op, "shape": shape, "peer": peer, "us": round(us, 2), "timing": timing, **extra})
    print(f"{op} {shape} {peer} {us:.1f} {'' if graph else timing} {extra or ''}", flush=True)


def rand(*shape: int, dtype: torch.dtype = BF16, grad: bool = False, std: float = 1.0) -> torch.Tensor:
    return (torch.randn(*shape, device="cuda", dtype=dtype) * std).requires_grad_(grad)


def rotation(bytes_per_set: float) -> range:
    return range(min(64, max(4, int(ROTATE_BYTES / bytes_per_set) + 1)))


def compiled(function: Function) -> Function:
    torch._dynamo.reset()
    made: Function = torch.compile(function, dynamic=False)
    return made


def forward_and_backward(op: str, shape: str, peers: dict[str, Function], sets: list[tuple[Any, Any]]) -> None:
    """Each set is (inputs, output gradient)."""

    def gradients(function: Function, inputs: Any, dy: torch.Tensor) -> Any:
        return torch.autograd.grad(function(*inputs), inputs, dy)

    for peer, function in peers.items():
        detached = [[t.detach() for t in inputs] for inputs, _ in sets]
        record(f"{op}.fwd", shape, peer, [partial(function, *inputs) for inputs in detached])
        record(f"{op}.fwd+bwd", shape, peer, [partial(gradients, function, inputs, dy) for inputs, dy in sets])


def ceilings() -> None:
    for mib in (16, 64, 128, 2048):
        pairs = [(rand(mib << 19), rand(mib << 19)) for _ in rotation(mib << 21)]
        # A kernel, not copy_: inside a graph that becomes a slower memcpy node.
        calls: list[Call] = [partial(torch.neg, a, out=b) for a, b in pairs]
        record("copy", f"{mib}MiB", "torch", calls, bytes=mib << 21)
    a, b = rand(8192, 8192), rand(8192, 8192)
    record("gemm", "8192x8192x8192", "cublas", [lambda: a @ b] * 4, flops=2 * 8192**3)


def norms() -> None:
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm

    def rms(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, w.shape, w, 1e-6)

    def layer(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, w.shape, w, b, 1e-6)

    for rows, cols in ((16384, 4096), (8192, 8192), (32768, 768), (262144, 128), (8, 4096)):
        w, b = rand(cols, grad=True), rand(cols, grad=True)
        data = [(rand(rows, cols, grad=True), rand(rows, cols)) for _ in rotation(rows * cols * 4)]
        peers: dict[str, Function]
        peers = {"torch": rms, "compile": compiled(rms), "liger": lambda x, w: liger_rms_norm(x, w, 1e-6)}
        forward_and_backward("rms_norm", f"{rows}x{cols}", peers, [((x, w), dy) for x, dy in data])
        peers = {"torch": layer, "compile": compiled(layer), "liger": lambda *a: liger_layer_norm(*a, 1e-6)}
        forward_and_backward("layer_norm", f"{rows}x{cols}", peers, [((x, w, b), dy) for x, dy in data])


def swiglu() -> None:
    from liger_kernel.transformers.functional import liger_swiglu

    def plain(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return F.silu(gate) * up

    shape = (8192, 14336)
    sets = [((rand(*shape, grad=True), rand(*shape, grad=True)), rand(*shape)) for _ in range(4)]
    peers = {"torch": plain, "compile": compiled(plain), "liger": liger_swiglu}
    forward_and_backward("swiglu", "8192x14336", peers, sets)


def cross_entropy() -> None:
    from liger_kernel.transformers.functional import liger_cross_entropy

    def plain(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.float(), target)

    for rows, vocab in ((16384, 32000), (8192, 50257), (8192, 128256), (4096, 262144)):
        x, target = rand(rows, vocab, grad=True), torch.randint(vocab, (rows,), device="cuda")
        for peer, loss in {"torch": plain, "compile": compiled(plain), "liger": liger_cross_entropy}.items():
            calls = [lambda: torch.autograd.grad(loss(x, target), x)] * 4
            record("cross_entropy.loss+grad", f"{rows}x{vocab}", peer, calls, graph=peer != "liger")


def linear_cross_entropy() -> None:
    from cut_cross_entropy import linear_cross_entropy as cce
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as liger

    def plain(x: torch.Tensor, w: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy((x @ w.T).float(), target)

    for tokens, hidden, vocab in ((8192, 4096, 128256), (8192, 2304, 256000), (16384, 576, 49152)):
        x, w = rand(tokens, hidden, grad=True), rand(vocab, hidden, grad=True, std=2 * hidden**-0.5)
        target = torch.randint(vocab, (tokens,), device="cuda")
        peers = {"torch": plain, "compile": compiled(plain), "liger": liger}
        peers["cce-exact"] = lambda *a: cce(*a, filter_eps=None)
        for peer, loss in peers.items():

            def step() -> Any:
                return torch.autograd.grad(loss(x, w, target), (x, w))

            step()
            torch.cuda.reset_peak_memory_stats()
            floor = torch.cuda.memory_allocated() + x.nbytes + w.nbytes
            step()
            scratch = (torch.cuda.max_memory_allocated() - floor) >> 20
            shape = f"{tokens}x{hidden}x{vocab}"
            record("linear_cross_entropy.loss+grad", shape, peer, [step], graph=False, scratch_mib=scratch)


def deepspeed_root() -> Path:
    spec = importlib.util.find_spec("deepspeed")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("deepspeed is not installed")
    return Path(spec.origin).parent


def build_lamb() -> Any:
    from torch.utils.cpp_extension import load

    csrc = deepspeed_root() / "ops/csrc"
    return load(
        "deepspeed_lamb",
        [str(path) for path in sorted((csrc / "lamb").iterdir())],
        extra_include_paths=[str(csrc / "includes")],
        extra_cuda_cflags=["-O3", "--use_fast_math", "-gencode=arch=compute_90,code=sm_90"],
    )


def bert_large_sizes() -> list[int]:
    h = 1024
    layer = [h * h, h] * 4 + [h, h] + [4 * h * h, 4 * h, 4 * h * h, h] + [h, h]
    return [30522 * h, 512 * h, 2 * h, h, h] + layer * 24 + [h * h, h]


def lamb() -> None:
    from timm.optim import Lamb

    kernel, no_copy = BUILDS["lamb"].result().lamb, torch.tensor([])
    for name, sizes in {"bert-large": bert_large_sizes(), "1x268435456": [1 << 28], "2000x4096": [4096] * 2000}.items():
        params = [rand(n, dtype=torch.float32, grad=True) for n in sizes]
        for p in params:
            p.grad = torch.randn_like(p)
        state = [(p.data, torch.zeros_like(p), torch.zeros_like(p), p.grad) for p in params]

        def step() -> None:
            for p, m, v, g in state:
                kernel(p, no_copy, m, v, g, 1e-3, 0.9, 0.999, 10.0, 0.01, 1e-8, 1.0, 1, 1, 1, 0.01)

        record("lamb", name, "deepspeed", [step], params=sum(sizes))
        record("lamb", name, "deepspeed-as-called", [step], graph=False)
        record("lamb", name, "timm", [Lamb(params).step], graph=False)
        record("adamw", name, "torch-fused", [torch.optim.AdamW(params, fused=True, capturable=True).step])


def build_fp6() -> Any:
    """DeepSpeed compiles its FP6 kernel out above sm_89, so a scratch copy lifts that guard."""
    work = Path(tempfile.mkdtemp()) / "fp6"
    kernels = deepspeed_root() / "inference/v2/kernels"
    shutil.copytree(kernels / "core_ops/cuda_linear", work)
    header = work / "include/kernel_matmul.cuh"
    header.write_text(header.read_text().replace("&& __CUDA_ARCH__ < 900", ""))
    from torch.utils.cpp_extension import load

    path = load(
        "deepspeed_fp6",
        [str(work / "linear_kernels_cuda.cu")],
        extra_include_paths=[str(kernels / "includes")],
        extra_cuda_cflags=[
            "-O3",
            "--use_fast_math",
            "-gencode=arch=compute_90,code=sm_90",
            "-U__CUDA_NO_HALF_OPERATORS__",
            "-U__CUDA_NO_HALF_CONVERSIONS__",
            "-U__CUDA_NO_HALF2_OPERATORS__",
        ],
        is_python_module=False,
    )
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).split()
    function = getattr(ctypes.CDLL(path), next(s for s in symbols if "17fp6_linear_kernel" in s))
    function.argtypes = [ctypes.c_void_p] * 6 + [ctypes.c_size_t] * 3 + [ctypes.c_void_p, ctypes.c_int]
    return function


def fp6() -> None:
    kernel = BUILDS["fp6"].result()

    def bits(count: int) -> torch.Tensor:
        return torch.randint(256, (count,), device="cuda", dtype=torch.uint8)

    for n, k in FP6_WEIGHTS:
        sets = rotation(n * k * 0.75)
        dense = [rand(n, k, dtype=torch.float16) for _ in sets]
        packed = [(bits(n * k // 4), bits(n * k // 2)) for _ in sets]
        scales = rand(n, dtype=torch.float16, std=1e-3)
        for m in FP6_BATCHES:
            shape = f"m{m}n{n}k{k}"
            x, y = rand(m, k, dtype=torch.float16), rand(m, n, dtype=torch.float16)
            record("fp6_gemm", shape, "cublas-f16", [partial(F.linear, x, w) for w in dense])

            def launch(w2: torch.Tensor, w4: torch.Tensor, split: int, scratch: torch.Tensor) -> None:
                pointers = [t.data_ptr() for t in (w2, w4, scales, x, y)]
                status = kernel(torch.cuda.current_stream().cuda_stream, *pointers, n, m, k, scratch.data_ptr(), split)
                assert status == 0, status

            options: dict[int, list[Call]] = {}
            for split in (1, 2, 3, 4, 7, 8, 14, 16) if m <= 512 else (1,):
                scratch = torch.empty(split * m * n, device="cuda")
                options[split] = [partial(launch, w2, w4, split, scratch) for w2, w4 in packed]
            best = min(options, key=lambda split: time_calls(options[split], graph=True))
            record("fp6_gemm", shape, "deepspeed-fp6", options[best], split_k=best)


def humming() -> None:
    from humming.layer import HummingLayer

    def layer(n: int, k: int) -> Any:
        made = HummingLayer(shape_n=n, shape_k=k, weight_config={"dtype": "float6e3m2"}, torch_dtype=torch.float16)
        made.cuda().load_from_unquantized(rand(n, k, dtype=torch.float16))
        made.transform()
        return made

    for n, k in FP6_WEIGHTS:
        layers = [layer(n, k) for _ in rotation(n * k * 0.75)]
        for m in FP6_BATCHES:
            x = rand(m, k, dtype=torch.float16)
            record("fp6_gemm", f"m{m}n{n}k{k}", "humming", [partial(f, x) for f in layers])


def granite() -> None:
    """One bf16 training step of a Granite 3 2B with random weights. Liger goes last: its patch is global."""
    import kernary
    from liger_kernel.transformers import apply_liger_kernel_to_granite
    from transformers import GraniteConfig, GraniteForCausalLM

    config = GraniteConfig(
        vocab_size=49155,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=40,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=0.015625,
        logits_scaling=8.0,
    )
    tokens = torch.randint(config.vocab_size, (4, 2048), device="cuda")

    def measure(peer: str) -> None:
        with torch.device("cuda"):
            model = GraniteForCausalLM(config).to(BF16)
        if peer == "compile":
            for block in model.model.layers:
                block.compile()
        if peer == "kernary":
            print(kernary.patch(model), flush=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> None:
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        record(
            "train_step",
            "granite-2b-4x2048",
            peer,
            [step],
            graph=False,
            peak_mib=torch.cuda.max_memory_allocated() >> 20,
        )

    for peer in ("torch", "compile", "kernary", "liger"):
        if peer == "liger":
            apply_liger_kernel_to_granite()
        measure(peer)
        gc.collect()
        torch.cuda.empty_cache()


GROUPS = {
    f.__name__: f for f in (ceilings, norms, swiglu, cross_entropy, linear_cross_entropy, lamb, fp6, humming, granite)
}


def main() -> None:
    out, names = Path(sys.argv[1]), sys.argv[2:] or list(GROUPS)
    pool = ThreadPoolExecutor()
    BUILDS.update(
        {name: pool.submit(build) for name, build in (("lamb", build_lamb), ("fp6", build_fp6)) if name in names}
    )
    for name in sorted(names, key=lambda name: name == "granite"):  # Last: Liger's patch outlives it.
        try:
            GROUPS[name]()
        except Exception as error:
            print(f"{name} FAILED: {str(error)[-1500:]}", flush=True)
        torch.cuda.empty_cache()
        out.write_text(json.dumps({"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": ROWS}))


if __name__ == "__main__":
    main()
