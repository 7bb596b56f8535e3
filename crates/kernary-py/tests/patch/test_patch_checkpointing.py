"""A recomputation takes the path of its forward pass, whatever has come or gone in between."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import kernary
import pytest
from tiny_models import assert_close, batch, build, pair, step
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from transformers.models.granite import modeling_granite


def hook_on(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


def spy_on(owner, name):
    return lambda _: mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


WATCHERS = {
    "activation": hook_on("model.layers.0.mlp.act_fn"),
    "norm": hook_on("model.layers.0.post_attention_layernorm"),
    "every module": lambda _: register_module_forward_hook(lambda *_: None),
    "rotate_half": spy_on(modeling_granite, "rotate_half"),
    "a norm's forward": spy_on(modeling_granite.GraniteRMSNorm, "forward"),
}


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def checkpointed_pair():
    stock, patched = pair("Granite", "cpu", use_cache=False)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    return stock, patched


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_one_pass_is_watched(watcher, watched):
    stock, patched = checkpointed_pair()

    def during(name):
        return WATCHERS[watcher](patched) if name == watched else nullcontext()

    with during("forward"):
        loss = patched(**batch("cpu")).loss
    with during("backward"):
        loss.backward()
    assert_close({"loss": loss, **gradients(patched)}, step(stock, batch("cpu")))


def test_each_forward_pass_keeps_its_own_path():
    models = checkpointed_pair()
    for model in models:
        with WATCHERS["activation"](model):
            first = model(**batch("cpu")).loss
        (first + model(**batch("cpu", seed=2)).loss).backward()
    assert_close(*map(gradients, reversed(models)))


@pytest.mark.parametrize("name", ["lm_head", "model.rotary_emb"])
def test_a_checkpoint_around_the_whole_model(name):
    stock, patched = pair("Granite", "cpu", use_cache=False)
    with hook_on(name)(patched):
        loss = checkpoint(partial(patched, **batch("cpu")), use_reentrant=False).loss
    loss.backward()
    assert_close({"loss": loss, **gradients(patched)}, step(stock, batch("cpu")))


def test_a_patch_between_the_passes():
    model = build("Granite", "cpu", use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = step(model, batch("cpu"))
    model.zero_grad()
    loss = model(**batch("cpu")).loss
    kernary.patch(model)
    loss.backward()
    assert_close({"loss": loss, **gradients(model)}, expected)
