"""A function that a fusion would not call is honoured when somebody replaces it, before the patch or after it."""

import functools

import kernary
import pytest
import torch
import torch.nn.functional as F
from tiny_models import assert_same_step, batch, build, pair, step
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


# The fusion that has to go, the owner and name of the function, and what is put in its place.
REPLACEMENTS = {
    "rotate_half": ("rope", lambda _: source, "rotate_half", doubled),
    "another model's rotate_half": ("rope", lambda _: source, "rotate_half", lambda _: modeling_cohere.rotate_half),
    "tables of a class": ("rope", lambda _: ROTARY, "forward", unevenly),
    "tables of an instance": ("rope", lambda model: model.model.rotary_emb, "forward", unevenly),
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
        assert op in {fusion.op for fusion in kernary.patch(patched).left}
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


def in_place(_, args, tables):
    tables[0][..., 0] = 0


def own_tables(_, args, kwargs):
    return args, kwargs | {"position_embeddings": uneven(kwargs["position_embeddings"])}


@pytest.mark.parametrize(
    "change",
    [
        lambda decoder: decoder.rotary_emb.register_forward_hook(in_place),
        lambda decoder: decoder.layers[0].register_forward_pre_hook(own_tables, with_kwargs=True),
        lambda decoder: decoder.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: in_place(_, args, kwargs["position_embeddings"]), with_kwargs=True
        ),
    ],
)
def test_tables_whose_halves_differ_are_read_whole(change):
    stock, patched = pair("Llama", "cpu")
    change(stock.model)
    change(patched.model)
    assert_same_step(stock, patched, batch("cpu"))


def test_probes_leave_the_random_numbers_alone_and_run_in_any_mode(monkeypatch):
    monkeypatch.setattr("kernary._patch.proofs.PROOFS", {})
    model, state = build("Gemma2", "cpu"), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert not kernary.patch(model).left
    assert torch.equal(torch.get_rng_state(), state)
