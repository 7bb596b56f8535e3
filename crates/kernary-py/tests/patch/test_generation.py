"""Our attention within transformers, and the graph of `generate`."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import kernary
import pytest
import torch
import transformers
from kernary._patch import caches, decode, replay
from tiny_models import OPTIONS, VOCABULARY, assert_same_step, batch, build, pair


def with_each_attention(name, device, **options):
    models = [build(name, device, **options) for _ in range(2)]
    for model, implementation in zip(models, ["eager", "kernary"], strict=True):
        model.set_attn_implementation(implementation)
    return models


def packed(device):
    inputs = batch(device) | {"use_cache": False, "attention_mask": None}
    return inputs | {"position_ids": torch.tensor([[*range(5), *range(7)], [*range(12)]], device=device)}


@pytest.mark.parametrize("name", ["Granite", "Mistral", "Gemma2"])
@pytest.mark.parametrize("make", [batch, packed, lambda device: batch(device) | {"attention_mask": None}])
def test_our_attention_trains_as_eager_does(name, make, device, calls):
    options = {"attn_logit_softcapping": 0.05} if name == "Gemma2" else {}
    inputs = make(device)
    if name != "Granite" and inputs["attention_mask"] is not None:
        # Eager attention gives a query that sees no key the mean of all values.
        inputs["attention_mask"][1, -3] = 1
    assert_same_step(*with_each_attention(name, device, **options), inputs)
    assert calls["attention"] == 2


def test_a_mask_with_gaps_goes_to_sdpa_unless_that_would_drop_a_softcap(device, calls):
    inputs = batch(device)
    inputs["attention_mask"][0, 3] = 0
    assert_same_step(*with_each_attention("Llama", device), inputs)
    assert calls["attention"] == 0
    with pytest.raises(ValueError, match="a mask with gaps, and a softcap"):
        with_each_attention("Gemma2", device)[1](**inputs)


@pytest.mark.parametrize("name", ["bloom", "mpnet", "falcon"])
def test_a_model_with_attention_of_its_own_refuses_ours(name):
    with torch.device("meta"), pytest.raises(ValueError, match="has attention of its own"):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name), attn_implementation="kernary")


def test_keys_chosen_by_index_are_refused():
    heads = torch.zeros(1, 1, 2, 8)
    with pytest.raises(ValueError, match="chooses keys by index"):
        transformers.AttentionInterface()["kernary"](None, heads, heads, heads, None, indices=torch.zeros(1, 2, 1))


@pytest.fixture
def steps(monkeypatch, device):
    """How each step of the graph's path has run. The CPU takes that path too, but for the capture."""
    if device.type == "cpu":
        monkeypatch.setattr(decode, "can_capture", lambda _: True)
        monkeypatch.setattr(replay, "side_stream", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(replay, "noted_obstacles", lambda _: contextlib.nullcontext(["no graph"]))
    taken, run = [], replay.Step.run

    def noted(self, inputs):
        taken.append(self.advance.__name__)
        return run(self, inputs)

    monkeypatch.setattr(replay.Step, "run", noted)
    return taken


def generated(model, device, tokens=14, gap=False, **options):
    prompt = torch.randint(3, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(prompt)
    mask[1, 2 * gap : 3] = 0
    inputs = {"input_ids": prompt.to(device), "attention_mask": mask.to(device)}
    counts = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.eval().generate(**inputs, **counts, return_dict_in_generate=True, output_logits=True, **options)


def assert_same_generation(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=2e-4)
    for ours, theirs in zip(found.past_key_values.layers, expected.past_key_values.layers, strict=True):
        assert (type(ours), ours.get_seq_length()) == (type(theirs), theirs.get_seq_length())
        torch.testing.assert_close([ours.keys, ours.values], [theirs.keys, theirs.values], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_generate_gives_the_stock_tokens_logits_and_cache(name, device, steps):
    stock, patched = pair(name, device)
    assert_same_generation(generated(patched, device), generated(stock, device))
    assert len(steps) == 13
    assert steps[-1] == ("replay" if device.type == "cuda" else "alone")
    assert patched.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["Llama", "Qwen3"])
@pytest.mark.parametrize("cache", ["static", None])
def test_either_cache_works_in_inference_mode(name, cache, device, steps):
    stock, patched = pair(name, device)
    with torch.inference_mode():
        found = generated(patched, device, cache_implementation=cache)
        assert_same_generation(found, generated(stock, device, cache_implementation=cache, disable_compile=True))
    assert len(steps) == 13


def test_the_cache_grows(device, steps, monkeypatch):
    monkeypatch.setattr(caches, "LEAST_ROOM", 4)
    stock, patched = pair("Gemma2", device)
    assert_same_generation(generated(patched, device, 48), generated(stock, device, 48))
    assert steps.count("rehearse") > 3


def test_a_later_call_sees_new_weights_and_continues_a_cache(device, steps):
    outputs = []
    for model in pair("Llama", device):
        first = generated(model, device)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
        mask = torch.ones_like(first.sequences)
        mask[1, :3] = 0
        options = {"min_new_tokens": 10, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
        outputs.append(
            model.generate(first.sequences, attention_mask=mask, past_key_values=first.past_key_values, **options)
        )
    assert_same_generation(*outputs)
    assert len(steps) == 13 + 9


def test_code_that_waits_for_the_device_is_not_captured(device, steps):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    stock, patched = pair("Llama", device, rope_parameters=rope, max_position_embeddings=10)
    assert_same_generation(generated(patched, device), generated(stock, device))
    assert steps[-1] == "alone"


@pytest.mark.parametrize("options", [{"gap": True}, {"tokens": 3}, {"output_hidden_states": True}, {"num_beams": 2}])
def test_other_calls_take_the_stock_path(options, device, steps):
    stock, patched = pair("Llama", device)
    assert_same_generation(generated(patched, device, **options), generated(stock, device, **options))
    assert not steps


def test_a_hook_sees_every_token(device, steps):
    _, patched = pair("Llama", device)
    seen = []
    patched.model.layers[1].register_forward_hook(lambda *_: seen.append(None))
    generated(patched, device)
    assert (len(seen), steps) == (14, [])


def test_copies_have_it_until_it_is_switched_off(device, steps):
    _, patched = pair("Llama", device)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        twin.lm_head.weight.data.zero_()
        assert not generated(twin, device).logits[-1].any()
    assert len(steps) == 2 * 13
    kernary.patch(patched, disable="decode")
    kernary.unpatch(twin)
    for model in (patched, twin):
        generated(model, device)
    assert len(steps) == 2 * 13


def test_sampling_draws_the_stock_tokens(device, steps):
    outputs = []
    for model in pair("Qwen3", device):
        transformers.set_seed(3)
        outputs.append(generated(model, device, do_sample=True))
    assert_same_generation(*outputs)
    assert steps


def test_a_model_that_is_not_causal_sees_only_the_tokens_so_far(device, steps):
    stock, patched = pair("Llama", device, is_causal=False)
    assert_same_generation(generated(patched, device), generated(stock, device))
    assert steps


def test_autocast_may_narrow_the_values_alone(device, steps):
    _, patched = pair("Llama", device)
    kernary.patch(patched, disable="rope")
    with torch.autocast(device.type, torch.bfloat16):
        found = generated(patched, device)
        kernary.patch(patched, disable=["rope", "decode"])
        torch.testing.assert_close(found.logits[1], generated(patched, device).logits[1], rtol=0, atol=0.1)
    assert len(steps) == 13


def test_an_earlier_call_for_hidden_states_costs_no_graph(device, steps):
    _, patched = pair("Llama", device)
    patched(**batch(device), output_hidden_states=True)
    generated(patched, device)
    assert len(steps) == 13


def test_threads_generate_and_sample_side_by_side(device, steps):
    stock, patched = pair("Llama", device)
    expected = generated(stock, device)
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(lambda turn: generated(patched, device, do_sample=turn % 2 == 1), range(24)))
    for found in outputs[::2]:
        assert_same_generation(found, expected)
    assert patched.config._attn_implementation == "sdpa"
