"""Trains a small Llama from scratch, stock and patched, and compares their validation losses seed for seed.

    python benches/agreement.py tokenize TEXT TOKENS.npy
    python benches/agreement.py train TOKENS.npy OUT.json     (needs an NVIDIA card with FP8 products)
    python benches/agreement.py draw OUT.json CURVES.svg

The model has 113 million parameters in f32, under bf16 autocast. It sees no token twice. All runs share the card.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8}
STEPS, WARM_UP, EVERY, BATCH, LENGTH, HELD_OUT, RATE = 2000, 200, 100, 8, 512, 256, 6e-4
SEEDS, LIMITS = (0, 1), {"stock": 0.0, "bf16": 0.005, "fp8": 0.01}
COLOURS = {"stock": "#59636e", "bf16": "#0550ae", "fp8": "#c2410c"}
Runs = list[dict[str, Any]]


def tokenize(text: Path, out: Path) -> None:
    import transformers

    paragraphs = [" ".join(each.split()) + "\n" for each in text.read_text(errors="replace").split("\n\n")]
    encoded = transformers.AutoTokenizer.from_pretrained(TOKENIZER)(paragraphs)["input_ids"]
    np.save(out, np.concatenate(encoded).astype(np.uint16)[: (STEPS * BATCH + HELD_OUT) * LENGTH])


def train(tokens: Path, seed: int, kind: str) -> dict[str, Any]:
    import kernary
    import torch
    import transformers

    rows = torch.from_numpy(np.load(tokens).astype(np.int64)).view(STEPS * BATCH + HELD_OUT, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].cuda()
    torch.manual_seed(seed)
    held_out, batches = rows[:HELD_OUT], rows[HELD_OUT:][torch.randperm(STEPS * BATCH)].split(BATCH)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
    options: dict[str, Any] = {"lr": RATE, "betas": (0.9, 0.95), "weight_decay": 0.1}
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)
    if kind != "stock":
        kernary.patch(model, precision="fp8" if kind == "fp8" else None)
        optimizer = kernary.optim.FusedAdamW(model.parameters(), **options)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARM_UP, STEPS)

    def loss_of(batch: torch.Tensor) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return model(input_ids=batch, labels=batch).loss

    losses = []
    for step, batch in enumerate(batches, 1):
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % EVERY == 0:
            with torch.no_grad():
                losses.append(round(torch.stack([loss_of(each) for each in held_out.split(BATCH)]).mean().item(), 4))
            print(kind, seed, step, losses[-1], file=sys.stderr, flush=True)
    return {"kind": kind, "seed": seed, "device": torch.cuda.get_device_name(), "losses": losses}


def gaps(runs: Runs, run: dict[str, Any]) -> list[float]:
    (stock,) = (each["losses"] for each in runs if (each["kind"], each["seed"]) == ("stock", run["seed"]))
    return [own / other - 1 for own, other in zip(run["losses"], stock, strict=True)]


def train_all(tokens: Path, out: Path) -> None:
    jobs = list(product(SEEDS, LIMITS))
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        runs = [job.result() for job in [pool.submit(train, tokens, *job) for job in jobs]]
    out.write_text(json.dumps(runs) + "\n")
    for run in runs:
        print(f"seed {run['seed']} {run['kind']:5} {run['losses'][-1]:.4f} {gaps(runs, run)[-1]:+.2%}")
    sys.exit(any(abs(gaps(runs, run)[-1]) > LIMITS[run["kind"]] for run in runs))


def draw(results: Path, out: Path) -> None:
    import matplotlib.pyplot as plt

    runs, steps = json.loads(results.read_text()), range(EVERY, STEPS + 1, EVERY)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}
    figure, (losses, differences) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for run in runs:
        style = {"color": COLOURS[run["kind"]], "linestyle": "--" if run["seed"] else "-", "linewidth": 1.2}
        losses.plot(steps, run["losses"], label=f"{run['kind']}, seed {run['seed']}", **style)
        differences.plot(steps, [100 * each for each in gaps(runs, run)], **style)
    losses.set(xlabel="Step", title="Validation loss")
    differences.set(xlabel="Step", title="Over the stock model's, %")
    losses.legend(frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    commands = {"tokenize": tokenize, "train": train_all, "draw": draw}
    if len(sys.argv) != 4 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
