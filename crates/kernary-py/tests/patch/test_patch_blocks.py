"""Blocks as programs: the same step as the stock model's, in one or two calls for each pass."""

import copy
import io
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import kernary
import pytest
import torch
from tiny_models import (
    LAYERS,
    OPTIONS,
    OTHERS,
    assert_close,
    assert_same_step,
    batch,
    build,
    nodes_of,
    pair,
    reasons,
    step,
)
from torch import Tensor, nn
from transformers import masking_utils

HEADS = {"Bert": {"head": "ForMaskedLM"}}


def error_of(found, exact):
    return sum((found[name].double() - exact[name]).square().sum() for name in exact).sqrt().item()


@pytest.mark.parametrize("name", [*OPTIONS, *OTHERS])
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_step_is_the_stock_models(name, use_cache, device, programs):
    assert_same_step(*pair(name, device, use_cache=use_cache, **HEADS.get(name, {})), batch(device))
    assert len(programs) >= (4 if use_cache else 2) * LAYERS


@pytest.mark.parametrize("name", OPTIONS)
def test_each_half_of_a_block_is_one_node_and_one_program_each_way(name, device, programs):
    loss = pair(name, device)[1](**batch(device)).loss
    assert nodes_of(loss)["KernaryBlockBackward"] == len(programs) == 2 * LAYERS
    loss.backward()
    assert len(programs) == 4 * LAYERS


def test_sums_are_made_inside_other_kernels(device, programs):
    _, patched = pair("Granite", device)
    loss = patched(**batch(device, length=80)).loss
    assert "AddBackward0" not in nodes_of(loss)
    loss.backward()
    before, after, *_, after_backward, before_backward = programs
    assert Counter(before) == {"rms_norm": 1, "linear": 3, "rope": 1}
    assert Counter(after) == {"linear": 4, "rms_norm": 1, "gated_activation": 1}
    assert "dropout_add" not in after_backward + before_backward
    assert before_backward.count("linear") == 2, "one product for the input's gradient, and one for the weights'"


@pytest.mark.parametrize("name", ["Granite", "Llama", "Qwen3", "Gemma2", "Phi3", "Bert"])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_16_bits_lose_no_more_than_in_the_stock_model(name, weights, use_cache, device, programs):
    quiet = {"resid_pdrop": 0.0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    stock, patched = pair(name, device, weights, use_cache=use_cache, **HEADS.get(name, {}), **quiet)
    inputs = batch(device, length=48)
    exact = step(copy.deepcopy(stock).double(), inputs)
    with torch.autocast(device.type, torch.bfloat16, enabled=weights == torch.float32):
        found, usual = step(patched, inputs), step(stock, inputs)
    assert all(found[name].dtype == weights for name, _ in stock.named_parameters())
    assert error_of(found, exact) < 1.3 * error_of(usual, exact)


@pytest.mark.parametrize(
    "trained", ["q_proj", "down_proj.weight", "layernorm", "embed_tokens", "1.mlp.up_proj", "bias"]
)
@pytest.mark.parametrize("use_cache", [True, False])
def test_frozen_parameters_get_no_gradient_and_the_others_theirs(trained, use_cache, device, programs):
    models = pair("Llama", device, use_cache=use_cache)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_same_step(*models, batch(device))
    assert all(each.grad is None for each in models[1].parameters() if not each.requires_grad)


@pytest.mark.parametrize("name", ["Qwen3", "Phi3", "Bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_step(name, reentrant, device, programs):
    models = pair(name, device, **HEADS.get(name, {}))
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*models, batch(device))


def test_a_recomputation_skips_the_last_product(device, programs):
    _, patched = pair("Granite", device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    step(patched, batch(device))
    assert [programs[turn].count("linear") for turn in (0, LAYERS)] == [7, 6]
    assert len(programs) == 3 * LAYERS


def test_a_block_keeps_less_than_its_finer_path(device, programs):
    def kept(**options):
        model, storages = build("Qwen3", device), {}
        kernary.patch(model, **options)

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model.model(batch(device, length=64)["input_ids"])
        return sum(each.nbytes() for each in storages.values())

    # Two normed inputs and the gate's result, for each of 128 tokens.
    assert kept(disable="attention") == kept(disable="block") - LAYERS * 128 * (2 * 32 + 48) * 4


CHANGES = {
    "a write through data": lambda model: [each.data.mul_(1.25) for each in model.parameters()],
    "a new tensor": lambda model: setattr(
        weight := model.model.layers[0].self_attn.k_proj.weight, "data", weight.data + 1
    ),
    "a transposed tensor": lambda model: setattr(
        weight := model.model.layers[0].mlp.up_proj.weight, "data", weight.data.T.contiguous().T
    ),
    "a new layer": lambda model: setattr(
        model.model.layers[1].mlp, "down_proj", copy.deepcopy(model.model.layers[0].mlp.down_proj)
    ),
    "a cast": lambda model: model.half().float(),
    "loading": lambda model: model.load_state_dict({name: 0.5 * each for name, each in model.state_dict().items()}),
    "a hook on a layer": lambda model: model.model.layers[0].self_attn.k_proj.register_forward_hook(
        lambda _, x, y: 2 * y
    ),
    "a hook on attention": lambda model: model.model.layers[0].self_attn.register_forward_hook(
        lambda _, x, y: (-y[0], None)
    ),
    "a hook on a norm": lambda model: model.model.layers[1].input_layernorm.register_forward_pre_hook(
        lambda _, x: x[0] + 1
    ),
    "a wrapper": lambda model: setattr(
        mlp := model.model.layers[0].mlp, "gate_proj", nn.Sequential(mlp.gate_proj, nn.Tanh())
    ),
    "a parametrization": lambda model: nn.utils.parametrizations.weight_norm(model.model.layers[0].self_attn.o_proj),
    "a multiplier": lambda model: setattr(model.model.layers[0], "residual_multiplier", 0.7),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_seen(change, device, programs):
    models, inputs = pair("Granite", device), batch(device, length=80)
    for model in models:
        step(model, inputs)
        CHANGES[change](model)
    programs.clear()
    assert_same_step(*models, inputs)
    assert programs


def test_copies_and_saved_models_run_as_blocks(device, programs):
    stock, patched = pair("Qwen3", device)
    step(patched, batch(device))
    assert patched.state_dict().keys() == stock.state_dict().keys()
    torch.save(patched, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)), torch.load(file, weights_only=False)):
        programs.clear()
        assert_same_step(stock, twin, batch(device))
        assert len(programs) == 4 * LAYERS


def test_gradients_accumulate_and_repeat_their_bits(device, programs):
    (_, patched), inputs = pair("Granite", device, attn_implementation="eager"), batch(device)
    once = {name: each.clone() for name, each in step(patched, inputs).items()}
    assert_close(step(patched, inputs), once, share=0)
    patched(**inputs).loss.backward()
    assert all(torch.equal(each.grad, 2 * once[name]) for name, each in patched.named_parameters())


def test_generation_with_a_cache_gives_the_stock_tokens(device, programs):
    prompt, options = batch(device)["input_ids"][:, :5], {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    stock, patched = (model.eval() for model in pair("Qwen3", device))
    kernary.patch(patched, disable="decode")
    with torch.inference_mode():
        assert torch.equal(patched.generate(prompt, **options), stock.generate(prompt, **options))
    assert len(programs) == 6 * 2 * LAYERS


def test_a_second_differentiation_is_refused(device, programs):
    mlp = pair("Llama", device)[1].model.layers[0].mlp
    x = torch.randn(2, 3, 32, device=device, requires_grad=True)
    (dx,) = torch.autograd.grad(mlp(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="twice"):
        (dx.sum() + x.sum()).backward()


class Unusual(nn.Module):
    """Reads, reuses and writes its values in ways that no transformer does."""

    def __init__(self, way):
        super().__init__()
        self.way, self.norm, self.act = way, nn.LayerNorm(32), nn.GELU()
        self.wide, self.back = nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x):
        wide = self.wide(self.norm(x))
        if self.way == "overlapping slices":
            y = self.act(wide[..., :32]) * wide[..., 16:48]
        elif self.way == "a slice and its whole":
            y = self.back(wide[..., 32:]) + wide.tanh()[..., :32] + wide[..., :32]
        elif self.way == "one tensor twice":
            y = self.back(x)
            y = self.act(y) * y + y * 2 + self.back(y)
        else:
            _ = self.back(x)
            y = wide[..., 8:40]
        return x + y


class Writing(Unusual):
    def forward(self, x):
        x = x.clone()
        normed = x + self.back(x.tanh())
        wide = self.wide(normed)
        wide[..., :32].mul_(2)
        y = self.back(self.norm(normed))
        y += wide[..., :32]
        x *= 3
        return x + y


class WritingThroughData(Unusual):
    def forward(self, x):
        x = x.clone()
        y = self.act(self.back(x.tanh()) + x)
        x.data.mul_(2)
        return y


class SwitchingGradients(Unusual):
    def forward(self, x):
        torch.set_grad_enabled(False)
        y = self.norm(x)
        torch.set_grad_enabled(True)
        return self.back(y)


class WithAnInPlaceLayer(Unusual):
    def __init__(self, way):
        super().__init__(way)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.back(x)
        self.relu(y[..., :16])
        return self.back(self.act(y))


WAYS = dict.fromkeys(["overlapping slices", "a slice and its whole", "one tensor twice", "an unused result"], Unusual)
WAYS |= {each.__name__: each for each in (Writing, WritingThroughData, SwitchingGradients, WithAnInPlaceLayer)}


@pytest.mark.parametrize("way", WAYS)
def test_unusual_code_computes_what_it_says(way, device, programs):
    stock = build("Llama", device)
    for layer in stock.model.layers:
        layer.mlp = WAYS[way](way).to(device)
    kernary.patch(patched := copy.deepcopy(stock))
    assert_same_step(stock, patched, batch(device))
    assert programs


def double(x):
    x.mul_(2)


class WritingElsewhere(Unusual):
    def forward(self, x):
        y = self.back(x)
        double(y[..., :16])
        return self.back(y)


def test_a_hidden_write_to_a_slice_is_an_error(device, programs):
    model = build("Llama", device)
    model.model.layers[0].mlp = WritingElsewhere("").to(device)
    kernary.patch(model)
    with pytest.raises(RuntimeError, match='pass `disable="block"`'):
        model(**batch(device))


def test_a_function_mode_sees_every_product(device, programs):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is nn.functional.linear else result

    x = torch.randn(2, 3, 32, device=device)
    layers = [each.model.layers[0].mlp for each in pair("Llama", device)]
    with Halving():
        torch.testing.assert_close(*(each(x) for each in layers))
    with torch.device(device):
        layers[1](x)
    assert len(programs) == 1


def test_saved_tensors_may_come_back_with_other_strides(device, programs):
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x.mT.contiguous().mT if x.dim() == 2 else x):
        assert_same_step(*pair("Llama", device), batch(device))


def test_blocks_are_reported_and_can_be_switched_off(device, programs):
    model = build("Llama", device)
    assert [each.module for each in kernary.patch(model).replaced if each.op == "block"] == [
        "model.layers.0",
        "model.layers.1",
    ]
    assert reasons(kernary.patch(model, disable="block"))["block", "model.layers.0"] == "it was switched off"
    assert reasons(kernary.patch(model))["block", "model.layers.0"] == "it was switched off"
    step(model, batch(device))
    assert not programs
    assert not kernary.patch(model, disable=()).left


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Mistral"])
def test_only_given_positions_are_searched_for_packed_sequences(name, device, monkeypatch):
    def search(positions):
        searched.append(positions)
        return find(positions)

    searched, find, (stock, patched) = [], masking_utils.find_packed_sequence_indices, pair(name, device)
    inputs = batch(device) | {"attention_mask": None, "use_cache": False}
    expected = step(stock, inputs)
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", search)
    assert_close(step(patched, inputs), expected)
    assert not searched
    assert_same_step(stock, patched, inputs | {"position_ids": torch.arange(12, device=device)[None] % 7})


@pytest.mark.parametrize("name", ["Granite", "Mistral"])
def test_nothing_in_a_step_waits_for_the_queue(name, cuda):
    (_, patched), inputs = pair(name, cuda, torch.bfloat16), batch(cuda, length=256)
    inputs["labels"][:, 100:] = -100
    # transformers looks at a mask on the host.
    inputs |= {"attention_mask": None, "use_cache": False}
    step(patched, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = patched(**inputs).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    is_hopper = torch.cuda.get_device_capability(cuda) == (9, 0)
    assert nodes_of(loss)["KernaryBlockBackward"] == (1 if is_hopper else 2) * LAYERS


def test_steps_that_find_the_same_memory_are_replayed_on_their_new_data(cuda):
    def results(turn):
        return {name: each.cpu() for name, each in step(patched, batches[turn % 2]).items()}

    def launches():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            results(0)
        return sum(event.count for event in profile.key_averages() if "LaunchKernel" in event.key)

    (_, patched), batches = pair("Qwen3", cuda, torch.bfloat16, use_cache=False), [batch(cuda, 64, n) for n in (1, 2)]
    at_first, expected = launches(), [results(0), results(1)]
    for turn in range(12):
        assert_close(results(turn), expected[turn % 2], share=0)
    assert launches() <= at_first - 30 * LAYERS


def test_another_thread_may_wait_for_the_device_while_blocks_are_recorded(cuda):
    def keep_waiting():
        while not is_done.is_set():
            torch.cuda.synchronize()

    (_, patched), is_done = pair("Qwen3", cuda, torch.bfloat16, use_cache=False), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(keep_waiting)
        try:
            for inputs in (batch(cuda, length) for length in range(16, 64, 8)):
                for _ in range(6):
                    step(patched, inputs)
        finally:
            is_done.set()
        waiting.result()
