"""Which layers `quantize` takes, and what the rest of a program may do with them."""

import copy
import pickle

import kernary
import pytest
import torch
import transformers
from fp6_models import TOKENS, assert_close, gpt2, granite_hybrid, llama, logits, mamba, t5
from kernary.nn import Fp6Linear
from op_cases import assert_same
from test_checkpoint import each_scheme, fp6_layers
from transformers.pytorch_utils import Conv1D


@pytest.mark.parametrize("make", [t5, granite_hybrid, mamba])
def test_a_model_that_reads_its_layers_weights_runs_as_before(make, device):
    model = make().to(device)
    expected = logits(model)
    assert len(kernary.quantize(model)) >= 4
    for training in (False, True):
        assert_close(logits(model.train(training)), expected)
    with torch.inference_mode():
        assert_close(logits(model), expected)


def test_gpt2_is_quantized_and_restored(device):
    model, original = gpt2().to(device), gpt2().to(device)
    projections = [name for name, layer in model.named_modules() if isinstance(layer, Conv1D)]
    assert kernary.quantize(model) == projections == fp6_layers(model)
    assert_close(logits(model), logits(original))
    assert_same([model.transformer.h[0].mlp.c_fc.weight.clone()], [original.transformer.h[0].mlp.c_fc.weight])
    assert kernary.dequantize(model) == projections and repr(model) == repr(original)
    assert_same(model.state_dict().values(), original.state_dict().values())


def test_a_head_is_left_wherever_the_model_lies():
    classifier, wrapper = llama(transformers.LlamaForSequenceClassification), torch.nn.Sequential(llama())
    assert len(kernary.quantize(classifier)) == len(kernary.quantize(wrapper)) == 14


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_finding_nothing_is_an_error_with_the_reason():
    shared, laden = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    laden.register_buffer("mask", torch.ones(4))
    for reason, layers in {
        "no linear layer to quantize$": [torch.nn.ReLU()],
        "`0` is left, since it is a Doubling": [Doubling(4, 4)],
        "`0.out_proj` is left": [torch.nn.MultiheadAttention(4, 2)],
        "shared": [shared, shared],
        "more than a weight": [laden],
        "it is in FP6": [Fp6Linear(4, 4)],
    }.items():
        with pytest.raises(ValueError, match=reason):
            kernary.quantize(torch.nn.Sequential(*layers))


@each_scheme
def test_a_cast_changes_the_weights_dtype_and_no_code(scales, device):
    layer = Fp6Linear.from_linear(torch.nn.Linear(64, 8, bias=False, device=device), scales=scales)
    x, before = torch.randn(2, 64, device=device), copy.deepcopy(layer.state_dict())
    expected = layer(x)
    for cast, dtype in [
        (lambda: layer.type(torch.float16), torch.float16),
        (layer.bfloat16, torch.bfloat16),
        (layer.share_memory, torch.bfloat16),
        (lambda: layer.type(torch.float32), torch.float32),
    ]:
        assert cast().weight.dtype == dtype
        assert_same([layer(x), *layer.state_dict().values()], [expected, *before.values()])
    assert_same(layer.type(torch.FloatTensor).state_dict().values(), [tensor.cpu() for tensor in before.values()])


def test_a_quantized_model_is_cast_copied_and_pickled():
    model = gpt2()
    kernary.quantize(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same([logits(other)], [logits(model)])
        assert other.half()(TOKENS).logits.dtype == torch.float16


def test_the_weight_reads_as_its_values(device):
    layer = Fp6Linear.from_linear(torch.nn.Linear(8, 4, device=device))
    weight, dense, x = layer.weight, layer.dequantize(), torch.randn(3, 8, device=device, requires_grad=True)
    assert (weight.shape, weight.device, weight.requires_grad) == (dense.shape, device, False)
    assert weight.tolist() == dense.tolist() == weight.cpu().numpy().tolist()
    reads = [weight.data.clone(), weight.T[1:] * 1, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    assert_same(reads, [dense, dense.T[1:], dense, dense])
    assert_close(torch.autograd.grad(torch.nn.functional.linear(x, weight).sum(), x)[0], dense.sum(0).expand(3, 8))
    assert_same([Fp6Linear.from_linear(layer).dequantize()], [dense])
    read = torch.compile(lambda x: x.to(layer.weight.dtype) @ layer.weight.T, backend="aot_eager", fullgraph=True)
    assert_close(read(x), x @ dense.T)


WRITES = [
    "layer.weight.zero_()",
    "layer.weight.data += 1",
    "layer.weight.data = ones",
    "layer.weight[0, 1] = 1",
    "layer.weight.T[0].mul_(2)",
    "layer.weight.chunk(2)[1].zero_()",
    "layer.weight.float().view(-1).zero_()",
    "torch.add(ones, ones, out=layer.weight)",
    "torch._foreach_zero_([layer.weight])",
    "layer.weight = torch.nn.Parameter(ones)",
    "layer.weight = Fp6Linear(8, 4).weight",
    "layer.weight.requires_grad_()",
    "layer.weight.requires_grad = True",
    "layer.reset_parameters()",
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_refused(mode):
    layer, ones = Fp6Linear.from_linear(torch.nn.Linear(8, 4)), torch.ones(4, 8)
    before = copy.deepcopy(layer.state_dict())
    for write in WRITES:
        with mode(), pytest.raises(RuntimeError, match=r"frozen.*kernary\.dequantize"):
            exec(write, globals(), {"layer": layer, "ones": ones})
    with pytest.raises(RuntimeError, match="load it before quantizing"):
        layer.load_state_dict({"weight": ones}, strict=False)
    assert_same(layer.state_dict().values(), before.values())


def test_marks_and_hooks_outlast_the_change_of_class():
    model, calls = torch.nn.Sequential(torch.nn.Linear(8, 4)), []
    model[0].is_residual = True
    kernary.quantize(model)
    model[0].register_forward_hook(lambda layer, *_: calls.append(layer.is_residual))
    expected = model(torch.ones(8))
    kernary.dequantize(model)
    assert_close(model(torch.ones(8)), expected)
    assert calls == [True, True] and type(model[0]) is torch.nn.Linear
