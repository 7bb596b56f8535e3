"""The examples of the released commit's docs, which `cargo xtask released-examples` extracted."""

import doctest
import os
import re
import subprocess
from pathlib import Path

import kernary
import pytest
import torch
from huggingface_hub import snapshot_download
from test_checkpoint import is_projection, llama, save_model

FIXTURE = (Path(__file__).resolve().parents[3] / "tests/data/v1/examples/python.md").read_text(encoding="utf-8")


def examples(language):
    found = re.findall(rf"^# (\S+)\n\n```{language}\n(.*?)^```", FIXTURE, re.DOTALL | re.MULTILINE)
    assert found
    return [pytest.param(code, id=Path(origin).name) for origin, code in found]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("code", examples("python"))
def test_an_example_of_a_released_page_runs(code):
    if '"smol-fp6"' in code:
        program = os.environ.get("KERNARY") or pytest.skip("KERNARY does not name the program")
        model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
        subprocess.run([program, "quantize", model, "smol-fp6"], check=True)
    # The page on case files leaves these to its reader.
    exec(code, {"x": torch.randn(2, 8), "w": torch.ones(8), "y": torch.randn(2, 8)})


@pytest.mark.parametrize("code", examples("pycon"))
def test_an_example_of_a_released_docstring_prints_the_same(code, tmp_path):
    if "folder" in code:
        save_model(llama(), tmp_path, "block", is_projection)
    modules = (kernary, kernary.functional, kernary.nn, kernary.optim)
    names = {name: getattr(module, name) for module in modules for name in module.__all__}
    names |= {"kernary": kernary, "torch": torch, "folder": tmp_path}
    failed, attempted = doctest.DocTestRunner(verbose=False).run(
        doctest.DocTestParser().get_doctest(code, names, "released", None, None)
    )
    assert attempted and not failed
