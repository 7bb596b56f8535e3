import re
from pathlib import Path

import pytest

PAGE = Path(__file__).resolve().parents[3] / "docs/pytorch.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("number", range(max(len(EXAMPLES), 1)))
def test_an_example_of_the_manual_runs(number):
    exec(EXAMPLES[number], {})
