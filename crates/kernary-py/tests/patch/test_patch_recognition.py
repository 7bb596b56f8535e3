"""Code that no table has seen is fused if it computes what a fused op does, and left if it only seems to."""

import copy
import functools
import importlib.util
import time

import kernary
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import LAYERS, FormedLogits, assert_close, assert_same_step, batch, build, reasons, step
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

LOG = []


class NewRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.tiny = nn.Parameter(torch.linspace(-1, 1, 32)), 0.03

    def forward(self, x):
        return self.normed(x)

    def normed(self, x):
        wide = x.float()
        return (wide / torch.sqrt((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + self.tiny) * (self.gain + 2)).to(
            x
        )


class Centred(NewRMSNorm):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True, correction=0) + self.tiny) ** -0.5 * self.gain


class ClampsFarOut(NewRMSNorm):
    def forward(self, x):
        return self.normed(x.clamp(-6e4, 6e4))


class CapsSoftly(NewRMSNorm):
    def forward(self, x):
        return self.normed(torch.tanh(x / 1e4) * 1e4)


class BranchesOnLength(NewRMSNorm):
    def forward(self, x):
        return self.normed(x) if x.shape[1] < 4096 else x


class BranchesOnDevice(NewRMSNorm):
    def forward(self, x):
        return self.normed(x) if self.gain.is_cpu else x


class CutsLongInputs(NewRMSNorm):
    def forward(self, x):
        return self.normed(x[:, :4096])


class Drops(NewRMSNorm):
    def forward(self, x):
        return F.dropout(self.normed(x), 1e-4, self.training)


class AddsNoise(NewRMSNorm):
    def forward(self, x):
        return self.normed(x) + 1e-9 * torch.randn_like(x)


class Remembers(NewRMSNorm):
    def forward(self, x):
        self.last = x
        return self.normed(x)


class Logs(NewRMSNorm):
    def forward(self, x):
        _ = LOG.append(1)
        return self.normed(x)


class StopsAGradient(NewRMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain


class AddsEpsOutside(NewRMSNorm):
    def forward(self, x):
        return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-9) * self.gain


class BranchesOnDtype(NewRMSNorm):
    def forward(self, x):
        return self.normed(x if x.dtype == torch.float32 else x.clamp(-1e3, 1e3))


def with_module(name, make, device="cpu"):
    stock = build("Llama", "cpu")
    stock.set_submodule(name, make())
    patched = copy.deepcopy(stock.to(device))
    state = torch.get_rng_state()
    report = kernary.patch(patched)
    assert torch.equal(torch.get_rng_state(), state)
    return stock, patched, report


MIDDLE = "model.layers.0.post_attention_layernorm"


@pytest.mark.parametrize(("cls", "op"), [(NewRMSNorm, "rms_norm"), (Centred, "layer_norm")])
def test_a_norm_in_other_words(cls, op, device, calls):
    stock, patched, report = with_module(MIDDLE, cls, device)
    assert not report.left
    assert_same_step(stock, patched, batch(device))
    assert calls[f"add_{op}"] == (LAYERS if op == "rms_norm" else 1)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (ClampsFarOut, "no fused op"),
        (CapsSoftly, "no fused op"),
        (BranchesOnLength, "branches on `x.shape[1] < 4096`"),
        (BranchesOnDevice, "branches on `self.gain.is_cpu`"),
        (CutsLongInputs, "cuts its input"),
        (Drops, "training mode"),
        (AddsNoise, "aten.randn_like"),
        (Remembers, "writes to `self.last`"),
        (Logs, "depends on LOG"),
        (StopsAGradient, "no fused op"),
        (AddsEpsOutside, "no fused op"),
    ],
)
def test_what_only_seems_a_norm_is_left_and_reported(cls, reason):
    stock, patched, report = with_module(MIDDLE, cls)
    assert reasons(report).keys() == {("rms_norm", MIDDLE), ("add_rms_norm", "model.layers.0")}
    assert all(reason in each for each in reasons(report).values())
    assert_same_step(stock, patched, batch("cpu"))


def test_only_the_dtypes_that_were_proved_are_fused(calls):
    stock, patched, _ = with_module("model.norm", BranchesOnDtype)
    x = 1e4 * torch.randn(3, 32)
    torch.testing.assert_close(patched.model.norm(x), stock.model.norm(x))
    assert calls["rms_norm"] == 1
    assert torch.equal(*(model.bfloat16().model.norm(x.bfloat16()) for model in (stock, patched)))
    assert calls["rms_norm"] == 1


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.act = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32), nn.SiLU()


class UpFirst(Mlp):
    def forward(self, x):
        return self.c(self.a(x) * F.gelu(self.b(x), approximate="tanh"))


class Clamped(Mlp):
    def forward(self, x):
        gate = self.a(x).clamp(max=0.5)
        return self.c(gate * torch.sigmoid(1.702 * gate) * (self.b(x).clamp(-0.5, 0.5) + 1))


class ClampsItsProduct(Mlp):
    def forward(self, x):
        return self.c((self.act(self.a(x)) * self.b(x)).clamp(-0.1, 0.1))


class NamesItsGate(Mlp):
    def forward(self, x):
        gate = self.act(self.a(x))
        up = F.dropout(self.b(x), 0.5, self.training)
        return self.c(gate * up)


class UsesItsGateTwice(Mlp):
    def forward(self, x):
        gate = self.act(self.a(x))
        product = gate * self.b(x)
        return self.c(product + gate)


class Broadcasts(Mlp):
    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x)[..., :1])


class ReliesOnItsOrderInMemory(Mlp):
    def forward(self, x):
        return self.c(self.act((self.a(x) + self.b(x)).mT).mT.view(-1, 48)).view_as(x)


MLPS = {
    UpFirst: {"geglu": 1},
    Clamped: {"gated_activation": 1},
    ClampsItsProduct: {"swiglu": 2},
    NamesItsGate: {"swiglu": 2},
    UsesItsGateTwice: {"activation": 1},
    Broadcasts: {"activation": 1},
    ReliesOnItsOrderInMemory: {},
}


@pytest.mark.parametrize("cls", MLPS)
def test_an_mlp_in_other_words(cls, device, calls):
    stock, patched, report = with_module("model.layers.0.mlp", cls, device)
    assert not report.left
    inputs = batch(device)
    expected, found = (step(model, inputs) for model in (stock, patched))
    assert_close(found, expected)
    assert calls.items() >= ({"swiglu": 1} | MLPS[cls]).items()


def test_source_that_has_changed_since_its_import_is_not_believed(tmp_path):
    text = "import torch\nclass Mlp(torch.nn.Module):\n    def forward(self, x):\n        return {}\n"
    path = tmp_path / "changing.py"
    path.write_text(text.format("torch.nn.functional.silu(x) * x * 2"))
    spec = importlib.util.spec_from_file_location("changing", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.format("torch.nn.functional.silu(x) * x * 3"))
    stock, patched, _ = with_module("model.layers.0.mlp", module.Mlp)
    assert_same_step(stock, patched, batch("cpu"))


class ReadsAProperty(NewRMSNorm):
    @property
    def late(self):
        raise RuntimeError("not yet")

    def forward(self, x):
        return self.normed(x) if self.tiny else self.late


class HasNoFunction(NewRMSNorm):
    forward = functools.partialmethod(NewRMSNorm.normed)


class HasAPrivateName(Mlp):
    __factor = 0.5

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x)) * self.__factor


ODD = {
    "property": ReadsAProperty,
    "no function": HasNoFunction,
    "private name": HasAPrivateName,
    "traced": lambda: torch.fx.symbolic_trace(UpFirst()),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.LayerNorm(32), nn.GELU())),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.LayerNorm(32)),
}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_odd_module_is_no_error(odd):
    stock, patched, _ = with_module(MIDDLE, ODD[odd])
    # torch's copy of a scripted module has no leaves to get gradients.
    torch.testing.assert_close(copy.deepcopy(patched)(**batch("cpu")).loss, stock(**batch("cpu")).loss)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda _, x: 2 * x)
    backward = staticmethod(lambda _, dy: 2 * dy)


def shifted_loss(logits, labels, **options):
    rows = logits[..., :-1, :].contiguous().float()
    return F.cross_entropy(rows.view(-1, rows.size(-1)), labels[..., 1:].reshape(-1), **options)


def masked_in_place(logits, labels):
    doubled = 2 * logits
    logits[..., 0] = -9
    return shifted_loss(doubled, labels) + shifted_loss(logits, labels)


FUSED_ENDS = {
    "shifted by hand": shifted_loss,
    "smoothed sum": lambda *both: shifted_loss(*both, label_smoothing=0.1, reduction="sum"),
    "masked rows": lambda logits, labels: F.cross_entropy(logits[labels >= 0], labels[labels >= 0]),
}
OTHER_ENDS = {
    "clamped": lambda logits, labels: shifted_loss(logits.clamp(-1e4, 1e4), labels),
    "negated": lambda logits, labels: shifted_loss(logits * -1, labels),
    "z-loss": lambda logits, labels: shifted_loss(logits, labels) + logits.logsumexp(-1).square().mean(),
    "written": masked_in_place,
    "autograd function": lambda logits, labels: shifted_loss(logits, labels) + Doubling.apply(logits).mean(),
}


class NewModel(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
        logits = torch.tanh(0.7 * logits) * 3 / 2
        return CausalLMOutput(loss=self.end(logits, labels), logits=logits)


def new_pair(end, device):
    stock = NewModel(build("Llama", "cpu").config).to(device)
    stock.end = end
    patched = copy.deepcopy(stock)
    return stock, patched, kernary.patch(patched)


@pytest.mark.parametrize("end", FUSED_ENDS | OTHER_ENDS)
def test_a_loss_in_other_words(end, device):
    stock, patched, report = new_pair((FUSED_ENDS | OTHER_ENDS)[end], device)
    with FormedLogits() as formed:
        found = step(patched, batch(device))
    assert formed.any == (end in OTHER_ENDS) == (("linear_cross_entropy", "") in reasons(report))
    assert_close(found, step(stock, batch(device)))
    assert_same_step(stock, patched, batch(device), loss_of=lambda output: output.loss + output.logits.square().mean())


@pytest.mark.parametrize("end", OTHER_ENDS)
def test_a_use_of_the_logits_that_the_patch_did_not_foresee(end, device):
    stock, patched, report = new_pair(shifted_loss, device)
    assert not report.left
    stock.end = patched.end = OTHER_ENDS[end]
    if end == "autograd function":
        with pytest.raises(RuntimeError, match="skip_logits=False"):
            patched(**batch(device))
    else:
        assert_same_step(stock, patched, batch(device))


def test_80_layers_are_patched_in_two_seconds(monkeypatch):
    monkeypatch.setattr("kernary._patch.probes.VERDICTS", {})
    kernary.patch(build("Llama", "cpu"), disable="rope")
    model, start = build("Qwen3", "cpu", num_hidden_layers=80), time.process_time()
    assert len(kernary.patch(model).replaced) == 7 * 80 + 2
    assert time.process_time() - start < 2
