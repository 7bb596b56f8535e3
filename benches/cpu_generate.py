"""Time the `generate` example on the CPU against llama.cpp and candle, with equal threads and 8-bit activations.

FOLDER is a Llama from Hugging Face, and GGUF is the same model in Q6_K. Needs llama-cpp-python, which pip builds for
this processor, and release builds of `generate` and of benches/candle-gguf on the PATH.

The sides take turns, and a figure is a side's median over the rounds. All of them spin while they wait, so any other
load ruins a round. Only kernary's side also picks its tokens.
"""

import argparse
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial

from llama_cpp import Llama

PROMPT, TOKENS = 128, 64


def reported(command: list[str], threads: int) -> list[float]:
    """The ms that a program gives for its prompt and for a token."""
    environment = {**os.environ, "RAYON_NUM_THREADS": str(threads), "CANDLE_NUM_THREADS": str(threads)}
    done = subprocess.run(command, check=True, capture_output=True, text=True, env=environment)
    return [float(ms) for ms in re.findall(r"([\d.]+) ms", done.stdout + done.stderr)]


def llama_cpp(gguf: str, threads: int, flash_attn: bool) -> list[float]:
    model = Llama(gguf, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attn, verbose=False)
    start = time.perf_counter()
    model.eval(range(1, PROMPT + 1))
    prompted = time.perf_counter()
    for token in range(TOKENS):
        model.eval([token])
    return [(prompted - start) * 1e3, (time.perf_counter() - prompted) * 1e3 / TOKENS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("gguf")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    prompt = " ".join(map(str, range(1, PROMPT + 1)))
    options = f"--ids --tokens {TOKENS} --device cpu --quantize all --round-activations".split()
    sides: dict[str, Callable[[], list[float]]] = {
        "kernary": partial(reported, ["generate", args.folder, prompt, *options], args.threads),
        "llama.cpp": partial(llama_cpp, args.gguf, args.threads, False),
        "llama.cpp, flash": partial(llama_cpp, args.gguf, args.threads, True),
        "candle": partial(reported, ["candle-gguf", args.gguf, str(PROMPT), str(TOKENS)], args.threads),
    }
    rounds = [{peer: side() for peer, side in sides.items()} for _ in range(args.rounds)]
    for peer in sides:
        prompts, tokens = zip(*(times[peer] for times in rounds), strict=True)
        token = f"{statistics.median(tokens):.1f} ms a token ({min(tokens):.1f} to {max(tokens):.1f})"
        print(f"{peer:18} {token}, {statistics.median(prompts):.0f} ms for the prompt")


if __name__ == "__main__":
    main()
