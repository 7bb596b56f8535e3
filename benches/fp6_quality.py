"""Measure a language model's size and perplexity in 16 bits and in each FP6 variant.

Usage: python fp6_quality.py KERNARY MODEL [--windows N] [--device D]
KERNARY is the path of the program, and MODEL a folder or a name on the Hugging Face hub. Needs torch, transformers
and kernary's Python package.

Each variant goes through `kernary quantize` and `kernary.from_pretrained`. The text is the part of Python's language
reference that the interpreter ships, so it differs between versions of Python; its hash is printed. Activations are
f32 throughout, so that only the weights differ. The exit status is 1 if no variant is within 2% of 16 bits.
"""

import argparse
import hashlib
import json
import math
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import kernary
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download  # type: ignore[import-not-found, unused-ignore]
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
MAX_RATIO = 1.02
PROMPT = "The capital of France is"
VARIANTS = [
    ["--format", format, "--scales", *scales]
    for format in ("e3m2", "e2m3")
    for scales in (["channel"], ["block"], ["block", "--scale-rule", "floor"])
]


def spread_windows(tokens: list[int], count: int) -> torch.Tensor:
    windows = torch.tensor(tokens[: len(tokens) // WINDOW * WINDOW]).view(-1, WINDOW)
    if not 1 <= count <= len(windows):
        sys.exit(f"--windows is {count}, but must be from 1 to {len(windows)}")
    return windows[:: len(windows) // count][:count]


def window_losses(model: Any, windows: torch.Tensor) -> torch.Tensor:
    losses = [F.cross_entropy(model(window[None]).logits[0, :-1], window[1:]) for window in windows]
    return torch.stack(losses).double()


def quantize(program: str, source: str, folder: str, options: list[str]) -> tuple[int, float]:
    """The bytes of the weights, and the mean relative error of those in FP6."""
    try:
        command = [program, "quantize", source, folder, "--json", *options]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot quantize: {error}")
    errors = [tensor["relative_error"] for tensor in report["tensors"] if tensor["left"] is None]
    return weight_bytes(folder), sum(errors) / len(errors)


def weight_bytes(folder: str) -> int:
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernary")
    parser.add_argument("model")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, spread evenly over the text")
    parser.add_argument("--device", default="cpu", help="torch's name for it")
    args = parser.parse_args()
    torch.set_grad_enabled(False)

    source = args.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer: Any = AutoTokenizer.from_pretrained(source)
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    windows = spread_windows(tokenizer(text, verbose=False).input_ids, args.windows).to(args.device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(args.device)
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    print(f"{windows.numel()} tokens of the reference of Python {platform.python_version()}, SHA-256 {digest}\n")
    print("| Options | MB | Weight error | Perplexity | Change | Continuation |\n|" + " --- |" * 6)

    def report(name: str, size: int, error: float, model: Any, baseline: torch.Tensor | None) -> torch.Tensor:
        losses, change = window_losses(model, windows), ""
        if baseline is not None:
            gaps = losses - baseline
            change = f"{math.expm1(gaps.mean()):+.1%} ± {gaps.std() / math.sqrt(len(gaps)):.1%}"
        continuation = tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
        cells = [name, f"{size / 1e6:.1f}", f"{error:.1%}", f"{losses.mean().exp():.2f}", change, repr(continuation)]
        print(f"| {' | '.join(cells)} |", flush=True)
        return losses

    model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    baseline, ratios = report("none", weight_bytes(source), 0, model.to(args.device), None), []
    for options in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            size, error = quantize(args.kernary, source, folder, options)
            model = kernary.from_pretrained(AutoModelForCausalLM, folder, device=args.device, dtype=torch.float32)
        losses = report(f"`{' '.join(options)}`", size, error, model, baseline)
        ratios.append(math.exp((losses - baseline).mean()))
    return int(not min(ratios) <= MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
