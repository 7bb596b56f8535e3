"""Time `generate` on a model of Llama 3 8B's shape, in bf16 and in kernary's FP6, eager and compiled.

Usage: python generate.py OUT.json [PATTERN]     (the pattern is searched for in a peer's name)

The peer `kernary-rust` is the `generate` example, which must be on the PATH. It times its own tokens.
The peers named `compile` ask for a static cache. transformers then compiles, unless the model is patched.

Weights are random. A token's time is the difference between generating 144 and 16, so it leaves out the prompt,
which is timed as one forward pass. The peers build and compile side by side, and are then timed one at a time.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from processes import Shared, rows_of

PEERS = ("torch", "compile", "kernary", "kernary-compile")
RUST = "kernary-rust"
BATCHES, PROMPT, LONG_PROMPT = (1, 16), 128, 4096


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def llama() -> Any:
    return transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192
    )


def build(peer: str) -> Any:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(llama(), dtype=torch.bfloat16).eval()
    if peer.startswith("kernary"):
        import kernary

        kernary.quantize(model)
        kernary.patch(model)
    return model


def calls(peer: str) -> dict[str, Callable[[], float]]:
    model = build(peer)
    options = {"cache_implementation": "static", "max_cache_len": 512} if peer.endswith("compile") else {}

    def generate(prompt: torch.Tensor, count: int) -> None:
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0, **options)

    def token(prompt: torch.Tensor) -> float:
        return (seconds(partial(generate, prompt, 144)) - seconds(partial(generate, prompt, 16))) / 128

    found: dict[str, Callable[[], float]] = {}
    for batch in BATCHES[: 1 if options else None]:  # Each batch size would compile for another minute.
        prompt = torch.randint(1, 128000, (batch, PROMPT), device="cuda")
        generate(prompt, 144)
        generate(prompt, 16)
        found[f"token llama-8b-b{batch}"] = partial(token, prompt)
    long = torch.randint(1, 128000, (1, LONG_PROMPT), device="cuda")
    prefill = torch.no_grad()(lambda: model(long, logits_to_keep=1, use_cache=False))
    prefill()
    return found | {f"prompt llama-8b-{LONG_PROMPT}": partial(seconds, prefill)}


def run(peer: str, shared: Shared) -> None:
    try:
        timed = calls(peer)
    except Exception as error:
        print(f"{peer} FAILED: {str(error)[:400]}", flush=True)
        timed = {}
    shared.wait_for_all()
    with shared.card:
        for problem, call in timed.items():
            op, shape = problem.split()
            us, mib = round(call() * 1e6), torch.cuda.memory_allocated() >> 20
            shared.rows.append({"op": op, "shape": shape, "peer": peer, "us": us, "held_mib": mib})
            print(f"{problem} {peer} {us / 1e3:.2f} ms, {mib} MiB", flush=True)


def rust_rows() -> Iterator[dict[str, Any]]:
    """As `kernary.quantize` does, it leaves the output layer in 16 bits."""

    def timed(batch: int, length: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            llama().save_pretrained(folder)
            prompt = " ".join(map(str, range(1, length + 1)))
            options = f"--ids --random-weights --quantize blocks --device cuda --tokens 144 --batch {batch}".split()
            done = subprocess.run(["generate", folder, prompt, *options], check=True, capture_output=True, text=True)
        print(f"{RUST} b{batch} {done.stderr.strip()}", flush=True)
        return [float(ms) * 1e3 for ms in re.findall(r"([\d.]+) ms", done.stderr)]

    for batch in BATCHES:
        yield {"op": "token", "shape": f"llama-8b-b{batch}", "peer": RUST, "us": round(timed(batch, PROMPT)[1])}
    yield {"op": "prompt", "shape": f"llama-8b-{LONG_PROMPT}", "peer": RUST, "us": round(timed(1, LONG_PROMPT)[0])}


def main() -> None:
    pattern = sys.argv[2] if sys.argv[2:] else ""
    rows = rows_of(run, [(peer,) for peer in PEERS if re.search(pattern, peer)])
    rows.extend(rust_rows() if re.search(pattern, RUST) else [])
    Path(sys.argv[1]).write_text(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}))


if __name__ == "__main__":
    main()
