import kernary
import pytest
import torch


def test_a_query_names_the_kernel_and_grades_it(device):
    x = torch.empty(64, 4096, device=device)
    support = kernary.query("rms_norm", x=x, weight=x[0], eps=1e-5)
    assert support.kernel.startswith("rms_norm/") and support.grade in ("tuned", "portable")
    assert (support.seconds is None) == (device.type == "cpu")


def test_it_answers_as_a_call_runs_a_transposed_input(device):
    assert kernary.query("softmax", x=torch.empty(128, 256, device=device).T).kernel is not None


def test_a_program_lists_its_steps(device):
    x, labels = torch.empty(64, 64, device=device), torch.empty(64, dtype=torch.int64, device=device)
    steps = kernary.query("linear_cross_entropy", x=x, weight=x, labels=labels).steps
    assert {"gemm", "cross_entropy"} <= {step.partition("/")[0] for step in steps}


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("rms_norm", {}, "was given no tensor"),
        ("rms", {"x": torch.empty(8)}, "there is no op named"),
        ("rms_norm", {"weight": torch.empty(8)}, "`x` is missing"),
        ("rms_norm", {"x": torch.empty(8), "weight": torch.empty(7)}, "`weight` has shape"),
    ],
)
def test_a_mistake_is_named(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        kernary.query(op, **arguments)
