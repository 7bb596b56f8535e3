"""Hold the error of linear cross-entropy's bf16 weight gradient against that of unfused PyTorch.

Usage: python linear_ce_error.py KERNARY [TOKENSxHIDDENxCLASSES ...]     (default: the shapes of peers.py)
KERNARY is the path of the program. Needs an NVIDIA GPU, torch and safetensors, and temporary files of
up to three times the weight's size.

Both gradients are of the mean loss, with default options, and both errors are against f64 on the same
bf16 inputs. The exit status is 1 if kernary's Frobenius error is more than twice PyTorch's.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file

Shape = tuple[int, int, int]

SHAPES: list[Shape] = [(8192, 4096, 128256), (8192, 2304, 256000), (16384, 576, 49152)]
MAX_RATIO = 2.0
CHUNK_ROWS = 512


def shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKENSxHIDDENxCLASSES, such as 8192x4096x128256")
    tokens, hidden, classes = map(int, text.split("x"))
    return tokens, hidden, classes


def kernary_gradient(program: str, x: torch.Tensor, w: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        case, out = str(Path(folder, "case.safetensors")), str(Path(folder, "out.safetensors"))
        inputs = {"x": x, "w": w, "target": target, "dy": torch.ones(())}
        tensors = {f"head/in/{name}": tensor.cpu() for name, tensor in inputs.items()}
        save_file(tensors, case, metadata={"head": json.dumps({"op": "linear_cross_entropy"})})
        # With no recorded outputs the exit status says little, so the result itself is what is required.
        command = [program, "replay", case, "--device", "cuda", "--out", out]
        try:
            finished = subprocess.run(command, capture_output=True, text=True, check=False)
        except OSError as error:
            sys.exit(f"cannot run {program}: {error}")
        if Path(out).exists():
            with safe_open(out, framework="pt") as results:
                names = results.keys()
                if "head/out/dw" in names:
                    return results.get_tensor("head/out/dw").cuda()
        sys.exit(f"{program} replay gave no dw:\n{finished.stdout}{finished.stderr}")


def torch_gradient(x: torch.Tensor, w: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    w = w.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy((x @ w.T).float(), target), w)[0]


def exact_gradient(x: torch.Tensor, w: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    w = w.double()
    dw = torch.zeros_like(w)
    for rows, labels in zip(x.double().split(CHUNK_ROWS), target.split(CHUNK_ROWS), strict=True):
        dlogits = torch.softmax(rows @ w.T, dim=1)
        dlogits[torch.arange(len(labels), device=labels.device), labels] -= 1
        dw.addmm_(dlogits.T, rows, alpha=1 / len(target))
    return dw


def errors(found: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """The relative Frobenius norm, and the largest absolute error."""
    difference = found.double().sub_(exact)
    return float(difference.norm() / exact.norm()), float(difference.abs_().max())


def is_within_limit(program: str, tokens: int, hidden: int, classes: int) -> bool:
    torch.manual_seed(0)
    x = torch.randn(tokens, hidden, device="cuda").bfloat16()
    w = (torch.randn(classes, hidden, device="cuda") * 2 * hidden**-0.5).bfloat16()
    target = torch.randint(classes, (tokens,), device="cuda")
    torch.cuda.empty_cache()  # The program needs memory too.
    fused = kernary_gradient(program, x, w, target)
    unfused = torch_gradient(x, w, target)
    exact = exact_gradient(x, w, target)
    ours, theirs = errors(fused, exact), errors(unfused, exact)
    name = f"{tokens}x{hidden}x{classes}"
    for measure, our, their in zip(("frobenius", "largest"), ours, theirs, strict=True):
        ratio = f"{our / their:.2f}" if their else "-"
        print(f"{name:20} {measure:10} {our:10.3e} {their:10.3e} {ratio:>6}", flush=True)
    return ours[0] <= MAX_RATIO * theirs[0]  # False for a NaN.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernary", help="the path of the kernary program")
    parser.add_argument("shapes", nargs="*", type=shape, metavar="TOKENSxHIDDENxCLASSES")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'shape':20} {'error':10} {'kernary':>10} {'torch':>10} {'ratio':>6}", flush=True)
    verdicts = [is_within_limit(arguments.kernary, *dims) for dims in arguments.shapes or SHAPES]
    print(f"{sum(verdicts)} of {len(verdicts)} shapes within {MAX_RATIO:g}x of PyTorch's Frobenius error")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
