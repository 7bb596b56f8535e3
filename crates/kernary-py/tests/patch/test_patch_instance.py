"""A patch belongs to one instance, leaves no mark on what is saved, and comes off again."""

import copy
import inspect
import io
import subprocess
import sys

import kernary
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import compile_regions
from kernary._patch.report import FUSIONS
from tiny_models import LAYERS, OPTIONS, assert_close, assert_same_step, batch, build, pair, reasons, step
from transformers.models.granite import modeling_granite


def attributes(model):
    return {name: (type(module), dict(vars(module))) for name, module in model.named_modules()}


def test_no_class_or_global_changes():
    def snapshot():
        classes = [each for each in vars(modeling_granite).values() if isinstance(each, type)]
        return dict(vars(modeling_granite)), [dict(vars(each)) for each in classes]

    model = build("Granite", "cpu")
    before = snapshot()
    kernary.patch(model)
    assert snapshot() == before


def test_unpatch_restores_everything_after_two_patches(calls):
    model = build("Granite", "cpu")
    expected, before = step(model, batch("cpu")), attributes(model)
    assert kernary.patch(model) == kernary.patch(model)
    step(model, batch("cpu"))
    assert calls["rope"] == LAYERS
    calls.clear()
    kernary.unpatch(model)
    kernary.unpatch(model)
    assert attributes(model) == before
    assert_close(step(model, batch("cpu")), expected, share=0)
    assert not calls


def test_unpatch_reaches_under_a_later_wrapper(calls):
    stock, patched = pair("Granite", "cpu")
    for module in patched.modules():
        add_hook_to_module(module, ModelHook())
    assert_same_step(stock, patched, batch("cpu"))
    assert calls["rms_norm"] == 2 * LAYERS + 1
    calls.clear()
    kernary.unpatch(patched)
    assert_same_step(stock, patched, batch("cpu"))
    assert not calls
    assert ("rms_norm", "model.norm") not in reasons(kernary.patch(patched))
    remove_hook_from_module(patched, recurse=True)
    assert not kernary.patch(patched).left
    assert_same_step(stock, patched, batch("cpu"))
    assert calls["linear_cross_entropy"] == 1


def test_signatures_names_and_checkpoints_are_unchanged(tmp_path):
    stock, patched = pair("Granite", "cpu", tie_word_embeddings=True)
    assert repr(patched) == repr(stock)
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    saved = []
    for index, model in enumerate((stock, patched)):
        model.save_pretrained(tmp_path / str(index))
        saved.append({path.name: path.read_bytes() for path in (tmp_path / str(index)).iterdir()})
    assert saved[0] == saved[1]
    assert "model.safetensors" in saved[0]


def pickled(model):
    stored = io.BytesIO()
    torch.save(model, stored)
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)


def shallow_copy(module):
    """Of each module, with parameters of its own."""
    twin = copy.copy(module)
    twin._modules = {name: shallow_copy(child) for name, child in module._modules.items()}
    twin._parameters = copy.deepcopy(module._parameters)
    return twin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, shallow_copy])
def test_a_copy_is_patched_and_runs_its_own_weights(duplicate, calls):
    stock, patched = pair("Granite", "cpu")
    twin = duplicate(patched)
    kernary.unpatch(patched)
    for parameter in patched.parameters():
        parameter.data.zero_()
    assert_same_step(stock, twin, batch("cpu"))
    assert calls["rope"] == calls["add_rms_norm"] == LAYERS
    kernary.unpatch(twin)
    assert not any("forward" in vars(module) for module in twin.modules())


def test_a_copy_by_accelerate_runs_its_own_head():
    stock, patched = pair("Granite", "cpu")
    twin = compile_regions(patched, backend="eager")
    twin.lm_head = stock.lm_head = torch.nn.Linear(32, stock.vocab_size)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(twin(**batch("cpu")).loss, stock(**batch("cpu")).loss)


@pytest.mark.parametrize("skip_logits", [None, True])
def test_a_replica_for_data_parallel_runs_its_own_weights(skip_logits, monkeypatch, calls):
    def broadcast(tensors, *_, **__):
        return [[1.5 * each for each in tensors]]

    # That is the only step of `replicate` that needs a GPU.
    monkeypatch.setattr(sys.modules[torch.nn.parallel.replicate.__module__], "_broadcast_coalesced_reshape", broadcast)
    results = []
    for model, options in zip(pair("Granite", "cpu"), ({}, {"skip_logits": skip_logits}), strict=True):
        (replica,) = torch.nn.parallel.replicate(model, [0])
        output = replica(**batch("cpu"), **options)
        output.loss.backward()
        gathered = type(output)((name, output[name]) for name in ("loss", "logits"))
        results.append({**gathered, **{name: each.grad for name, each in model.named_parameters()}})
    assert_close(results[1], results[0])
    assert calls["rope"] == calls["add_rms_norm"] == calls["swiglu"] == LAYERS
    assert calls["linear_cross_entropy" if skip_logits else "cross_entropy"] == 1


@pytest.mark.parametrize("skip_logits", [None, True])
def test_data_parallel_with_two_replicas_on_one_card(skip_logits, cuda):
    stock, patched = (torch.nn.DataParallel(model, [0, 0]) for model in pair("Granite", cuda, use_cache=False))
    expected = step(stock, batch(cuda), lambda output: output.loss.mean())
    assert_close(step(patched, batch(cuda) | {"skip_logits": skip_logits}, lambda output: output.loss.mean()), expected)


@pytest.mark.parametrize("name", OPTIONS)
def test_nothing_is_left(name):
    report = kernary.patch(build(name, "cpu"))
    assert report.architecture == name
    assert not report.left
    assert "replaced rope in model.layers.0.self_attn and 1 more" in str(report)


RUNS = {"gated_activation": "swiglu"}


@pytest.mark.parametrize("op", ["rms_norm", "add_rms_norm", "gated_activation", "rope", "linear_cross_entropy"])
def test_a_fusion_is_switched_off_by_name_and_stays_off_in_a_copy(op, calls):
    stock, patched = pair("Granite", "cpu")
    step(patched, batch("cpu"))
    before = set(calls)
    report = kernary.patch(patched, disable=[op])
    assert {(fusion.op, fusion.reason) for fusion in report.left} == {(op, "it was switched off")}
    for model in (patched, pickled(patched)):
        calls.clear()
        assert_same_step(stock, model, batch("cpu"))
        assert before - set(calls) == {RUNS.get(op, op)}


def test_with_all_switched_off_only_that_choice_is_kept():
    model = build("Granite", "cpu")
    before = attributes(model)
    assert not kernary.patch(model, disable=FUSIONS).replaced
    assert not kernary.patch(model).replaced
    del model._kernary_options
    assert attributes(model) == before


def test_what_cannot_be_patched_gets_a_clear_error():
    with pytest.raises(ValueError, match=r"`disable` holds 'swiglu'.*gated_activation"):
        kernary.patch(build("Granite", "cpu"), disable="swiglu")
    with pytest.raises(TypeError, match=r"Linear.*transformers model"):
        kernary.patch(torch.nn.Linear(1, 1))
    for function in (kernary.patch, kernary.unpatch):
        with pytest.raises(TypeError, match=r"str.*torch\.nn\.Module"):
            function("ibm-granite/granite-3.0-2b-base")


def test_importing_kernary_does_not_import_transformers():
    subprocess.run([sys.executable, "-c", "import sys, kernary; sys.exit('transformers' in sys.modules)"], check=True)
