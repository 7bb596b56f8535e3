"""Nothing that changes a model is bypassed, whether it came before the patch or after it."""

import copy
import functools

import kernary
import peft
import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import ModelHook, add_hook_to_module
from tiny_models import LAYERS, FormedLogits, assert_close, assert_same_step, batch, build, pair, reasons, step
from transformers.loss import loss_utils
from transformers.models.granite import modeling_granite
from transformers.utils.deprecation import deprecate_kwarg

either_order = pytest.mark.parametrize("patch_first", [False, True])

# Each module that a fusion would not call, with that fusion and its place.
BYPASSED = {
    "model.layers.0.post_attention_layernorm": ("add_rms_norm", "model.layers.0"),
    "model.layers.0.mlp.act_fn": ("gated_activation", "model.layers.0.mlp"),
    "lm_head": ("linear_cross_entropy", ""),
}


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def subclass(module):
    class Doubled(type(module)):
        def forward(self, x):
            return 2 * super().forward(x)

    module.__class__ = Doubled


def replace_forward(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda _, args, output: 2 * output),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "backward hook": lambda module: module.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
    "accelerate": lambda module: add_hook_to_module(module, Doubling()),
    "forward": replace_forward,
    "subclass": subclass,
}


def changed_pair(change, patch_first, device="cpu"):
    stock, patched = build("Granite", device), build("Granite", device)
    report = kernary.patch(patched) if patch_first else None
    change(stock)
    change(patched)
    return stock, patched, report or kernary.patch(patched)


@either_order
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", BYPASSED)
def test_a_changed_module_is_still_called(name, change, patch_first, calls):
    stock, patched, report = changed_pair(lambda model: CHANGES[change](model.get_submodule(name)), patch_first)
    assert_same_step(stock, patched, batch("cpu"))
    assert calls["rope"] == LAYERS
    assert name.rpartition(".")[2] in reasons(kernary.patch(patched) if patch_first else report)[BYPASSED[name]]


def test_a_global_hook_sees_every_module():
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        for model in pair("Granite", "cpu"):
            model(**batch("cpu"))
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@either_order
@pytest.mark.parametrize("suffix", ["RMSNorm", "MLP", "Attention", "DecoderLayer", "ForCausalLM"])
def test_a_forward_replaced_on_the_class_still_runs(suffix, patch_first, monkeypatch):
    cls, model, ran = getattr(modeling_granite, f"Granite{suffix}"), build("Granite", "cpu"), []
    inner = cls.forward

    @functools.wraps(inner)
    def forward(self, *args, **kwargs):
        ran.append(self)
        return inner(self, *args, **kwargs)

    if patch_first:
        kernary.patch(model)
    monkeypatch.setattr(cls, "forward", forward)
    if not patch_first:
        assert any(cls.__name__ in fusion.reason for fusion in kernary.patch(model).left)
    model(**batch("cpu"))
    assert set(ran) == {module for module in model.modules() if isinstance(module, cls)}


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.0.self_attn"])
def test_a_retired_keyword_reaches_its_decorator(name, monkeypatch, calls):
    model, x = build("Granite", "cpu"), torch.randn(1, 4, 32)
    module = model.get_submodule(name)
    decorate = deprecate_kwarg("tables", "99", new_name="position_embeddings")
    monkeypatch.setattr(type(module), "forward", decorate(type(module).forward))
    assert not kernary.patch(model).left
    tables = model.model.rotary_emb(x, torch.arange(4)[None])
    expected = module(x, position_embeddings=tables)[0]
    assert calls["rope"] == 1
    with pytest.warns(FutureWarning, match="tables"):
        torch.testing.assert_close(module(x, tables=tables)[0], expected)
    assert calls["rope"] == 2


@either_order
def test_a_replaced_rotation_still_runs(patch_first, monkeypatch, calls):
    def change(_):
        monkeypatch.setattr(modeling_granite, "apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k))

    stock, patched, _ = changed_pair(change, patch_first)
    assert_same_step(stock, patched, batch("cpu"))
    assert not calls["rope"]
    assert ("rope", "model.layers.0.self_attn") in reasons(kernary.patch(patched))


@either_order
def test_a_loss_function_of_its_own(patch_first):
    def change(model):
        model.loss_function = lambda logits, **_: logits.square().mean()

    stock, patched, _ = changed_pair(change, patch_first)
    assert_same_step(stock, patched, batch("cpu"))
    assert "loss_function" in reasons(kernary.patch(patched))["linear_cross_entropy", ""]


def test_a_replaced_step_of_the_loss_still_runs(monkeypatch):
    stock, patched = pair("Granite", "cpu")
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda logits, *_, **__: logits.square().mean())
    assert_same_step(stock, patched, batch("cpu"))


@either_order
def test_a_norm_of_another_class_computes_what_it_did(patch_first, calls):
    def change(model):
        model.model.layers[1].post_attention_layernorm = torch.nn.RMSNorm(32, eps=0.3)

    stock, patched, report = changed_pair(change, patch_first)
    assert_same_step(stock, patched, batch("cpu"))
    assert not report.left
    assert calls["add_rms_norm"] == LAYERS - patch_first


def test_a_setting_that_changes_later_is_honoured():
    stock, patched = pair("Granite", "cpu")
    for model in (stock, patched):
        block = model.model.layers[0]
        block.input_layernorm.variance_epsilon = block.post_attention_layernorm.variance_epsilon = 0.5
        block.residual_multiplier, model.config.logits_scaling = torch.tensor(0.6), 0.3
    assert_same_step(stock, patched, batch("cpu"))


@either_order
@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"target_modules": "all-linear"}, "linear_cross_entropy"),
        ({"target_modules": ["lm_head", "gate_proj"]}, "cross_entropy"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "post_attention_layernorm"]}, "cross_entropy"),
    ],
)
def test_lora(options, loss, patch_first, device, calls):
    def adapted(model):
        torch.manual_seed(3)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))

    stock, patched = pair("Granite", device) if patch_first else (build("Granite", device), build("Granite", device))
    stock, patched = adapted(stock), adapted(patched)
    if not patch_first:
        left = {fusion.op for fusion in kernary.patch(patched).left}
        assert ("linear_cross_entropy" in left) == (loss == "cross_entropy")
    assert_same_step(stock, patched, batch(device))
    assert (calls[loss], calls["swiglu"]) == (1, LAYERS)
    kernary.unpatch(patched)
    calls.clear()
    step(patched, batch(device))
    assert not calls


def test_per_example_gradients_come_from_transformers_code(calls):
    def gradients(model):
        def loss(weights, tokens):
            return torch.func.functional_call(model, weights, tokens, {"labels": tokens}).loss

        weights = dict(model.named_parameters())
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, batch("cpu")["input_ids"][:, None])

    stock, patched = pair("Granite", "cpu", attn_implementation="eager")
    assert_close(gradients(patched), gradients(stock))
    assert not calls


@either_order
@pytest.mark.parametrize("offloaded", [(), ("model.layers.1", "model.norm", "lm_head")])
def test_a_device_map_costs_no_fusion_but_the_blocks(offloaded, patch_first, device, tmp_path, calls):
    stock, patched = build("Granite", device), build("Granite", "cpu")
    names = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1", "model.norm", "lm_head")
    places = {name: "disk" if name in offloaded else device.index if device.type == "cuda" else "cpu" for name in names}
    if patch_first:
        kernary.patch(patched)
    dispatch_model(patched, places, offload_dir=tmp_path, force_hooks=True)
    if not patch_first:
        assert {each.op for each in kernary.patch(patched).left} <= {"block"}
    # accelerate gives an offloaded weight no gradient.
    results = []
    for model in (stock, patched):
        calls.clear()
        with FormedLogits() as formed:
            output = model(**batch(device))
            output.loss.backward()
        results.append(
            {"loss": output.loss, "logits": output.logits, "embedding": model.model.embed_tokens.weight.grad}
        )
    assert_close(results[1], results[0])
    assert not formed.any
    each_layer = dict.fromkeys(("add_rms_norm", "swiglu", "rope"), LAYERS)
    assert calls == {"rms_norm": LAYERS + 1, "linear_cross_entropy": 1, **each_layer}


def test_a_wrapper_from_before_the_patch_stays_and_is_reported(calls):
    def change(model):
        inner = model.forward
        model.forward = lambda **inputs: inner(**inputs, num_items_in_batch=3)

    stock, patched, report = changed_pair(change, False)
    assert reasons(report) == {("linear_cross_entropy", ""): "its forward was replaced on the instance"}
    assert_same_step(stock, patched, batch("cpu"))
    assert calls["rope"] == LAYERS
    kernary.unpatch(patched)
    assert_same_step(stock, patched, batch("cpu"))


def test_a_device_that_is_not_served_is_named_and_left():
    model = build("Granite", "meta")
    report = kernary.patch(model)
    assert not report.replaced
    assert all("meta" in fusion.reason for fusion in report.left)
    assert not any("forward" in vars(module) for module in model.modules())


def test_moving_to_what_is_not_served(calls):
    stock, patched = pair("Granite", "cpu")
    tokens = batch("meta")["input_ids"]
    on_meta = copy.deepcopy(patched).to("meta")
    assert on_meta(tokens, labels=tokens).logits.is_meta
    assert_same_step(stock.double(), patched.double(), batch("cpu"))
    assert not calls


def test_a_weight_of_a_tensor_subclass_is_left_to_it(calls):
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is not torch.nn.functional.linear:
                return super().__torch_function__(function, types, args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return 2 * function(*args)

    def change(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.data.as_subclass(Doubled), requires_grad=False)

    stock, patched, report = changed_pair(change, False)
    assert_same_step(stock, patched, batch("cpu"))
    assert "Doubled" in reasons(report)["linear_cross_entropy", ""]
