"""`KERNARY_POLICY`, which a process reads once."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, torch
from pathlib import Path
from kernary import _backend, functional

policy = Path(os.environ["KERNARY_POLICY"])
policy.write_text("version = 1\\n[cpu]\\nthraeds = 2")
try:
    # What a patched model asks. An answer would make it do without kernary.
    _backend.refusal(torch.device("cpu"), torch.float32)
except ValueError as error:
    print(error)

policy.write_text("version = 1\\n[cpu]\\nforbid = ['swiglu/*']")
functional.swiglu(torch.ones(2, 8), torch.ones(2, 8))
"""


def test_a_mistake_is_raised_and_a_policy_is_obeyed(tmp_path: Path) -> None:
    environment = os.environ | {"KERNARY_POLICY": str(tmp_path / "p.toml")}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False)
    assert "line 3" in done.stdout and "the nearest is `threads`" in done.stdout, done.stderr
    assert "UnsupportedError" in done.stderr and "is forbidden by the policy" in done.stderr
