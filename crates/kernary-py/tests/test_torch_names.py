"""A layer that bears the name of torch's gives torch's result, or refuses."""

import kernary
import pytest
import torch
from op_cases import assert_near


def assert_as_torch(name, inputs, *arguments, **options):
    assert_near(*([getattr(module, name)(*arguments, **options)(*inputs)] for module in (kernary.nn, torch.nn)))


def distributions(*shape):
    return torch.randn(shape).log_softmax(-1), torch.randn(shape).softmax(-1)


@pytest.mark.parametrize("shape", [(7,), (3, 7), (3, 1, 7), (2, 3, 7), (1, 2, 3, 7)], ids=str)
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_kl_div(reduction, shape):
    inputs = distributions(*shape)
    if reduction != "batchmean" or shape in [(3, 7), (3, 1, 7)]:
        assert_as_torch("KLDivLoss", inputs, reduction=reduction)
        return
    for loss in (kernary.nn.KLDivLoss(reduction=reduction), kernary.functional.kl_div):
        with pytest.raises(ValueError, match=r'"batchmean" needs \[batch, classes\]'):
            loss(*inputs)
    reshaped = [each.reshape(len(each), -1) for each in inputs]
    assert_near([kernary.functional.kl_div(*reshaped)], [torch.nn.KLDivLoss(reduction=reduction)(*inputs)])


@pytest.mark.parametrize("shape", [(2, 6, 6), (2, 6, 5), (2, 6, 6, 6), (2, 6, 3, 4), (2, 6, 1)], ids=str)
def test_classes_in_the_second_dimension_are_refused(shape):
    logits, labels = torch.randn(shape), torch.randint(6, (2, *shape[2:]))
    for loss in (kernary.nn.CrossEntropyLoss(), kernary.functional.cross_entropy):
        with pytest.raises(ValueError, match=r"logits.movedim\(1, -1\)"):
            loss(logits, labels)
    found = kernary.nn.CrossEntropyLoss()(logits.movedim(1, -1).flatten(0, -2), labels.flatten())
    assert_near([found], [torch.nn.CrossEntropyLoss()(logits, labels)])


def test_options_may_be_set_later():
    logits, labels = torch.randn(5, 6), torch.tensor([0, 1, 2, 1, 5])
    ours, theirs = kernary.nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss()
    for name, value in {"ignore_index": 1, "label_smoothing": 0.2, "reduction": "none"}.items():
        assert getattr(ours, name) == getattr(theirs, name)
        setattr(ours, name, value)
        setattr(theirs, name, value)
        assert_near([ours(logits, labels)], [theirs(logits, labels)])
    with pytest.raises(TypeError, match=r"no option `weight`.*class_weight"):
        ours.weight = torch.ones(6)


@pytest.mark.parametrize(("name", "arguments"), [("RMSNorm", [8]), ("LayerNorm", [8]), ("GroupNorm", [2, 8])])
def test_a_norm_has_torchs_default_eps(name, arguments):
    assert_as_torch(name, [1e-3 * torch.randn(3, 8)], *arguments)


def test_the_default_eps_of_rms_norm_in_bf16():
    x = (1e-3 * torch.randn(3, 8)).bfloat16()
    assert_near(*([module.RMSNorm(8, dtype=x.dtype)(x)] for module in (kernary.nn, torch.nn)), x.dtype)
