"""The common architectures give the loss, gradients and text that they gave before."""

import kernary
import pytest
import torch
from tiny_models import LAYERS, OPTIONS, assert_close, assert_same_step, batch, build, pair, step

every_architecture = pytest.mark.parametrize("name", OPTIONS)


def expected_calls(name):
    norms = {"Qwen3": 3, "Gemma2": 3, "Olmo2": 4}.get(name, 1)
    counts = {"rms_norm": norms * LAYERS + 1, "rope": LAYERS, "linear_cross_entropy": 1}
    counts["geglu" if name == "Gemma2" else "swiglu"] = LAYERS
    return counts if name == "Olmo2" else {**counts, "add_rms_norm": LAYERS}


@every_architecture
@pytest.mark.parametrize("tied", [False, True])
def test_loss_and_gradients_match(name, tied, device, calls):
    stock, patched = pair(name, device, tie_word_embeddings=tied)
    assert (patched.lm_head.weight is patched.model.embed_tokens.weight) == tied
    expected = step(stock, batch(device))
    assert not calls
    assert_close(step(patched, batch(device)), expected)
    assert calls == expected_calls(name)


@every_architecture
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_near_to_f32_as_before(name, autocast, device, calls):
    options = {"resid_pdrop": 0.0} if name == "Phi3" else {}
    exact = step(build(name, device, **options), batch(device))

    def error(model):
        forward = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(model.forward)
        loss = forward(**batch(device)).loss
        loss.backward()
        assert loss.dtype == torch.float32
        assert loss.item() == pytest.approx(exact["loss"].item(), rel=1e-2)
        return torch.cat([(each.grad - exact[name]).flatten() for name, each in model.named_parameters()]).norm()

    stock, patched = pair(name, device, torch.float32 if autocast else torch.bfloat16, **options)
    assert error(patched) < 1.5 * error(stock)
    assert calls.keys() >= expected_calls(name).keys() - ({"add_rms_norm"} if autocast else set())


@every_architecture
def test_norms_round_where_the_model_does(name, device):
    stock, patched = pair(name, device, torch.bfloat16)
    x = torch.randn(64, 32, device=device, dtype=torch.bfloat16)
    # The other casting changes about a quarter of the elements.
    assert (patched.model.norm(x) != stock.model.norm(x)).float().mean() < 0.02


@every_architecture
def test_generate_gives_the_same_logits(name, device, calls):
    prompt = batch(device)["input_ids"][:, :4]
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, found = (model.eval().generate(prompt, **options) for model in pair(name, device))
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert calls["rope"] == 3 * LAYERS


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, device, calls):
    stock, patched = pair("Granite", device, use_cache=False)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(stock, patched, batch(device))
    assert calls["add_rms_norm"] == 2 * LAYERS


def test_hidden_states_and_attentions(device, calls):
    inputs = {**batch(device), "output_hidden_states": True, "output_attentions": True}
    expected, found = (model(**inputs) for model in pair("Granite", device, attn_implementation="eager"))
    assert list(found) == list(expected)
    assert len(found.attentions) == LAYERS
    for key in ("hidden_states", "attentions"):
        torch.testing.assert_close(found[key], expected[key], rtol=1e-4, atol=1e-4)
    assert calls == expected_calls("Granite")


@pytest.mark.parametrize(
    ("activation", "op"), [("gelu", "geglu"), ("swish", "swiglu"), ("gelu_new", "geglu"), ("relu", None)]
)
def test_other_activations(activation, op, device, calls):
    assert_same_step(*pair("Llama", device, hidden_act=activation), batch(device))
    assert calls.keys() & {"geglu", "swiglu"} == ({op} if op else set())


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_other_heads(head, device, calls):
    model, tokens = build("Llama", device, head), batch(device)["input_ids"]
    expected = model(tokens)[0]
    assert not kernary.patch(model).left
    torch.testing.assert_close(model(tokens)[0], expected, rtol=1e-4, atol=1e-4)
    assert calls["add_rms_norm"] == LAYERS
