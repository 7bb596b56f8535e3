"""Our attention in the place of `sdpa`, as a part of its block."""

import contextlib

import kernary
import pytest
import torch
from tiny_models import LAYERS, OPTIONS, assert_close, assert_same_step, batch, build, nodes_of, pair, reasons, step
from torch.nn.attention import SDPBackend, sdpa_kernel


def padded_on_the_left(inputs):
    mask = inputs["attention_mask"].flip(1)
    # The last token of padding sees no key, so what it predicts is left out.
    return inputs | {
        "attention_mask": mask,
        "labels": inputs["input_ids"].masked_fill(mask.roll(1, 1) * mask == 0, -100),
    }


def packed(inputs):
    places = torch.tensor([[*range(5), *range(7)], [*range(12)]], device=inputs["labels"].device)
    return inputs | {"attention_mask": None, "position_ids": places}


MASKS = {
    "none": lambda inputs: inputs | {"attention_mask": None},
    "right": lambda inputs: inputs,
    "left": padded_on_the_left,
    "packed": packed,
}


def count(programs, op):
    return sum(each.count(op) for each in programs)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("mask", MASKS)
def test_a_block_is_one_node_and_one_program_each_way(name, mask, device, programs):
    (stock, patched), inputs = pair(name, device, use_cache=False), MASKS[mask](batch(device))
    assert nodes_of(patched(**inputs).loss)["KernaryBlockBackward"] == len(programs) == LAYERS
    programs.clear()
    assert_same_step(stock, patched, inputs)
    assert [count(programs, op) for op in ("attention", "attention_backward", "rope")] == [LAYERS, LAYERS, 2 * LAYERS]


@pytest.mark.parametrize("mask", ["none", "right"])
def test_an_encoder_sees_both_ways(mask, device, programs):
    models = pair("Bert", device, head="ForMaskedLM", attention_probs_dropout_prob=0.0, hidden_dropout_prob=0.0)
    assert_same_step(*models, MASKS[mask](batch(device)))
    assert count(programs, "attention") == LAYERS * (mask == "none")


def test_with_a_cache_it_is_a_node_of_its_own(device, programs):
    assert nodes_of(pair("Llama", device)[1](**batch(device)).loss)["KernaryAttentionBackward"] == LAYERS


def with_a_gap(inputs):
    inputs["attention_mask"][0, 3] = 0
    return inputs


def with_an_own_mask(inputs):
    return inputs | {"attention_mask": torch.ones(2, 1, 12, 12, dtype=torch.bool).tril().to(inputs["labels"].device)}


@pytest.mark.parametrize(
    ("options", "change", "context"),
    [
        ({"attention_dropout": 0.3}, dict, contextlib.nullcontext),
        ({"attn_implementation": "eager"}, dict, contextlib.nullcontext),
        ({}, with_a_gap, contextlib.nullcontext),
        ({}, with_an_own_mask, contextlib.nullcontext),
        ({}, dict, lambda: sdpa_kernel(SDPBackend.MATH)),
    ],
    ids=["dropout", "eager", "a gap", "an own mask", "a chosen kernel"],
)
def test_other_calls_keep_transformers_attention(options, change, context, device, programs):
    (stock, patched), inputs = pair("Llama", device, use_cache=False, **options), change(batch(device))
    with context():
        assert_same_step(stock, patched, inputs)
        assert "KernaryAttentionBackward" not in nodes_of(patched(**inputs).loss)
    assert programs
    assert count(programs, "attention") == 0


def test_a_replaced_function_of_torch_is_called(device, programs, monkeypatch):
    own = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: own(*a, **k) / 2)
    assert_same_step(*pair("Llama", device, use_cache=False), batch(device))


def test_a_recomputation_takes_the_attention_of_the_forward_pass(device, programs):
    (stock, patched), inputs = pair("Llama", device), batch(device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    loss = patched(**inputs).loss
    with sdpa_kernel(SDPBackend.MATH):
        loss.backward()
    found = {name: each.grad for name, each in patched.named_parameters()}
    assert_close({"loss": loss.detach(), **found}, step(stock, inputs))


def test_a_whole_step_repeats_its_bits(device, programs):
    (_, patched), inputs = pair("Qwen3", device, torch.bfloat16, use_cache=False), batch(device, length=300)
    once = {name: each.clone() for name, each in step(patched, inputs).items()}
    assert_close(step(patched, inputs), once, share=0)


def test_it_is_reported_and_can_be_switched_off(device, programs):
    model, first = build("Llama", device, use_cache=False), ("attention", "model.layers.0")
    assert first in [(each.op, each.module) for each in kernary.patch(model).replaced]
    assert reasons(kernary.patch(model, disable="attention"))[first] == "it was switched off"
    step(model, batch(device))
    assert (len(programs), count(programs, "attention")) == (4 * LAYERS, 0)
    model.set_attn_implementation("eager")
    assert reasons(kernary.patch(model, disable=()))[first] == 'the model has chosen "eager"'


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hidden", [slice(0, 5), slice(8, 9)])
def test_a_mask_that_a_hook_changes_between_layers_is_read_again(mode, hidden, device, programs):
    def knock_out(_layer, _args, kwargs):
        kwargs["attention_mask"][:, :, -1, hidden] = False

    inputs, logits = padded_on_the_left(batch(device)), []
    for model in pair("Llama", device, use_cache=False):
        model.eval().model.layers[1].register_forward_pre_hook(knock_out, with_kwargs=True)
        with mode():
            logits.append({"last": model(**inputs).logits[:, -1]})
    assert count(programs, "attention") > 0
    assert_close(logits[1], logits[0])
