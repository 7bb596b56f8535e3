"""A function that a fusion would not call is honoured when somebody replaces it, before the patch or after it."""

import functools

import kernary
import pytest
import torch
import torch.nn.functional as F
from tiny_models import assert_same_step, batch, build, pair, step
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._pytree import tree_map
from transformers import activations
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma2 import modeling_gemma2 as source

ROTARY = source.Gemma2RotaryEmbedding


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def uneven(tables):
    return tables[0].cumsum(-1), tables[1]


def unevenly(function):
    return functools.wraps(function)(lambda *args, **kwargs: uneven(function(*args, **kwargs)))


def activation(model):
    return model.model.layers[0].mlp.act_fn


# The fusion that has to go, if any, the owner and name of the function, and what is put in its place.
REPLACEMENTS = {
    "rotate_half": ("rope", lambda _: source, "rotate_half", doubled),
    "another model's rotate_half": (None, lambda _: source, "rotate_half", lambda _: modeling_cohere.rotate_half),
    "tables of a class": (None, lambda _: ROTARY, "forward", unevenly),
    "tables of an instance": (None, lambda model: model.model.rotary_emb, "forward", unevenly),
    "_norm of a class": ("rms_norm", lambda _: source.Gemma2RMSNorm, "_norm", doubled),
    "_norm of an instance": (
        "add_rms_norm",
        lambda model: model.model.layers[0].pre_feedforward_layernorm,
        "_norm",
        doubled,
    ),
    "a norm's call": ("add_rms_norm", lambda _: source.Gemma2RMSNorm, "__call__", doubled),
    "rsqrt": ("rms_norm", lambda _: torch, "rsqrt", lambda _: torch.reciprocal),
    "an activation's forward": ("gated_activation", lambda _: activations.GELUTanh, "forward", doubled),
    "an activation's function": ("gated_activation", activation, "act", lambda _: F.relu),
    "linear": ("linear_cross_entropy", lambda _: F, "linear", doubled),
    "tanh": ("linear_cross_entropy", lambda _: torch, "tanh", lambda _: torch.sin),
    "cross_entropy": (
        "linear_cross_entropy",
        lambda _: F,
        "cross_entropy",
        lambda stock: functools.partial(stock, label_smoothing=0.3),
    ),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_replaced_function_is_honoured(replacement, patch_first, monkeypatch):
    op, owner_in, name, replace = REPLACEMENTS[replacement]
    stock, patched = build("Gemma2", "cpu"), build("Gemma2", "cpu")
    before = step(stock, batch("cpu"))["loss"]
    if patch_first:
        assert not kernary.patch(patched).left
    for owner in {owner_in(stock), owner_in(patched)}:
        monkeypatch.setattr(owner, name, replace(getattr(owner, name)))
    if not patch_first:
        left = {fusion.op for fusion in kernary.patch(patched).left}
        assert op in left if op else not left
    assert (step(stock, batch("cpu"))["loss"] - before).abs() > 1e-4
    assert_same_step(stock, patched, batch("cpu"))


@pytest.mark.parametrize("replace", [doubled, lambda _: F.relu])
def test_a_replaced_silu_is_honoured(replace, monkeypatch):
    stock, patched = pair("Llama", "cpu")
    monkeypatch.setattr(F, "silu", replace(F.silu))
    assert_same_step(stock, patched, batch("cpu"))
    assert {fusion.op for fusion in kernary.patch(patched).left} == {"gated_activation"}


def test_a_replacement_that_no_probe_could_tell_apart_still_runs(monkeypatch):
    ran, rotate_half = [], source.rotate_half
    monkeypatch.setattr(source, "rotate_half", lambda x: ran.append(x) or rotate_half(x))
    _, patched = pair("Gemma2", "cpu")
    patched(**batch("cpu"))
    assert len(ran) == 2 * len(patched.model.layers)


def test_a_fusion_returns_with_its_helper(monkeypatch, calls):
    _, patched = pair("Gemma2", "cpu")
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(source, "rotate_half", torch.neg)
        patched(**batch("cpu"))
    assert not calls["rope"]
    patched(**batch("cpu"))
    assert calls["rope"]


def in_place(tables):
    tables[0].data[..., 0] = 0
    return tables


def mapped(tables):
    return tree_map(lambda table: table.cumsum(-1), tables)


def with_tables(kwargs, change):
    return kwargs | {"position_embeddings": change(kwargs["position_embeddings"])}


def pre_hook(module, change):
    module.register_forward_pre_hook(lambda _, args, kwargs: (args, with_tables(kwargs, change)), with_kwargs=True)


def hook(module, change):
    module.register_forward_hook(lambda _, args, kwargs, out: with_tables(kwargs, change) and out, with_kwargs=True)


def wrapper(module, change):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **with_tables(kwargs, change))


def subclass(module, change):
    class Changing(type(module)):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **with_tables(kwargs, change))

    module.__class__ = Changing


@pytest.mark.parametrize("change", [in_place, mapped])
@pytest.mark.parametrize("way", [pre_hook, hook, wrapper, subclass])
def test_tables_that_others_change_are_read_whole(way, change, calls):
    stock, patched = pair("Llama", "cpu")
    for model in (stock, patched):
        way(model.model.layers[0].self_attn, change)
    with torch.inference_mode():
        torch.testing.assert_close(patched(**batch("cpu")).loss, stock(**batch("cpu")).loss)
    assert calls["rope"] == 2


def test_tables_that_are_changed_at_their_source_or_by_the_caller_are_read_whole():
    def by_hand(model):
        x = model.model.embed_tokens(batch("cpu")["input_ids"])
        return model.model.layers[0](x, position_embeddings=mapped(model.model.rotary_emb(x, torch.arange(12)[None])))

    stock, patched = pair("Llama", "cpu")
    torch.testing.assert_close(by_hand(patched), by_hand(stock))
    for model in (stock, patched):
        model.model.rotary_emb.register_forward_hook(lambda _, args, tables: in_place(tables))
    assert_same_step(stock, patched, batch("cpu"))


def test_a_hook_or_a_wrapper_on_a_block_costs_no_fusion(calls):
    _, patched = pair("Llama", "cpu", use_cache=False)
    layers = patched.model.layers
    layers[0].register_forward_hook(lambda *_: None)
    layers[1] = checkpoint_wrapper(layers[1])
    assert len(patched(**batch("cpu"), output_hidden_states=True).hidden_states) == 3
    assert calls["rope"] == 2


def test_probes_leave_the_random_numbers_alone_and_run_in_any_mode(monkeypatch):
    monkeypatch.setattr("kernary._patch.probes.VERDICTS", {})
    model, state = build("Gemma2", "cpu"), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert not kernary.patch(model).left
    assert torch.equal(torch.get_rng_state(), state)
