"""Measure how far FP6 moves a language model's predictions, with and without calibrated rounding.

Usage: python fp6_calibration.py TEXT MODEL [MODEL ...]

It calibrates on the first 60,000 characters of the file TEXT, and measures on other text: 8 windows of that of
fp6_quality.py. The divergence is the mean KL over tokens from the model as it was published, with f32 activations.
"""

import copy
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import kernary
import torch
from fp6_quality import spread_windows
from transformers import AutoModelForCausalLM, AutoTokenizer

CHARACTERS, WINDOWS = 60_000, 8


def divergence(exact: Any, model: Any, windows: torch.Tensor) -> float:
    total = 0.0
    for window in windows:
        p, q = (each(window[None]).logits[0].log_softmax(-1) for each in (exact, model))
        total += (p.exp() * (p - q)).sum(-1).mean().item()
    return total / len(windows)


def main(text: Path, names: list[str]) -> None:
    torch.set_grad_enabled(False)
    calibration, unseen = (
        text.read_text()[:CHARACTERS],
        "\n".join(dict.fromkeys(map(topics.__getitem__, sorted(topics)))),
    )
    for name in names:
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        windows, found = spread_windows(tokenizer(unseen, verbose=False).input_ids, WINDOWS), []
        for options in ({}, {"calibration": calibration, "tokenizer": tokenizer}):
            kernary.quantize(model := copy.deepcopy(exact), **options)
            found.append(divergence(exact, model, windows))
        print(f"{name}: {found[0]:.5f} nearest, {found[1]:.5f} calibrated, {found[1] / found[0] - 1:+.0%}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
