import doctest
import inspect
import re
from pathlib import Path

import kernary
import pytest
import torch
from test_checkpoint import is_projection, llama, save_model

PAGES = [Path(__file__).resolve().parents[3] / f"docs/{name}.md" for name in ("pytorch", "quantizing")]
TEXT = "".join(page.read_text(encoding="utf-8") for page in PAGES)
EXAMPLES = re.findall(r"^```python\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("number", range(max(len(EXAMPLES), 1)))
def test_an_example_of_the_manual_runs(number):
    exec(EXAMPLES[number], {})


PUBLIC = {
    name: item
    for module in (kernary, kernary.functional, kernary.nn, kernary.optim)
    for name in module.__all__
    if callable(item := getattr(module, name))
}
SHOWN_BY = {"FaultError": "synchronize", "Fusion": "patch", "PatchReport": "patch", "unpatch": "patch"}
SHOWN_BY["Support"] = "query"


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name, tmp_path):
    shown = PUBLIC[SHOWN_BY.get(name, name)]
    assert shown is PUBLIC[name] or f"`{shown.__name__}`" in PUBLIC[name].__doc__
    if "`folder` is what" in shown.__doc__:
        save_model(llama(), tmp_path, "block", is_projection)
    names = {"kernary": kernary, "torch": torch, "folder": tmp_path, name: PUBLIC[name]}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(shown), names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
