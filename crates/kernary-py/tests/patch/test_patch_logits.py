"""The logits of a training call are formed only for those who ask, and are those of that call."""

import copy
import pickle
import weakref

import pytest
import torch
from accelerate.utils import convert_to_fp32
from kernary import functional
from tiny_models import OBJECTIVES, FormedLogits, assert_close, assert_same_step, batch, pair
from torch.utils._pytree import tree_leaves


def assert_same_logits(found, expected, **options):
    assert_close({"logits": found}, {"logits": expected}, **options)


def walked(output):
    return dict(output.items())["logits"]


@pytest.mark.parametrize("name", ["Granite", "Gemma2"])
def test_logits_in_training_come_when_read(name, device):
    stock, patched = pair(name, device)
    expected = stock(**batch(device))
    with FormedLogits() as formed:
        found = patched(**batch(device))
        assert list(found) == list(expected)
        assert found[0] is found["loss"] is found.loss
        assert (walked(found).shape, walked(found).dtype) == (expected.logits.shape, expected.logits.dtype)
        found.loss.backward()
    assert not formed.any
    assert_same_logits(found.logits, expected.logits)
    assert type(found.logits) is torch.Tensor
    assert found.logits is found["logits"] is found[1] is found[:2][1] is found.get("logits") is walked(found)


READERS = {
    "items": walked,
    "values": lambda output: list(output.values())[1],
    "to_tuple": lambda output: output.to_tuple()[1],
    "pytree": lambda output: tree_leaves(output)[1],
    "dict": lambda output: dict(output)["logits"],
    "copy": lambda output: copy.copy(output).logits,
}


@pytest.mark.parametrize("reader", READERS)
def test_generic_code_finds_a_tensor_with_gradients(reader, device):
    def loss_of(output):
        logits = READERS[reader](output)
        assert isinstance(logits, torch.Tensor)
        return logits.square().mean()

    assert_same_step(*pair("Gemma2", device, use_cache=False), batch(device), loss_of=loss_of)


def masked_in_place(logits):
    logits[..., :5] = 0
    logits.div_(2)
    return logits


USES = {
    "in place": masked_in_place,
    "reshaped in place": lambda logits: logits.transpose_(0, 1).unsqueeze_(0).double(),
    "cast": lambda logits: logits.bfloat16().float(),
    "in a list": lambda logits: torch.cat([logits, logits]),
    "kernary": functional.log_softmax,
    "tolist": lambda logits: torch.tensor(logits.tolist()),
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "repr": lambda logits: torch.tensor(float(len(repr(logits)) > 100)),
}


@pytest.mark.parametrize("use", USES)
def test_walked_logits_serve_as_any_tensor(use, device):
    def results(model):
        used = USES[use](walked(model(**batch(device))))
        if used.grad_fn is None:
            return {"used": used}
        return {"used": used, "gradient": torch.autograd.grad(used.square().mean(), model.lm_head.weight)[0]}

    expected, found = map(results, pair("Granite", device))
    assert_close(found, expected, share=2**-7 if use == "cast" else 1e-4)


@pytest.mark.parametrize("keep", [torch.Tensor.detach, torch.Tensor.clone])
def test_a_logger_keeps_the_values_that_it_takes(keep, device):
    stock, patched = pair("Llama", device)
    kept = keep(walked(patched(**batch(device))))
    patched.lm_head.weight.data.zero_()
    assert_same_logits(kept, stock(**batch(device)).logits)


@torch.no_grad()
def test_a_write_to_what_a_hook_kept_leaves_the_logits(device):
    stock, patched = pair("Llama", device)
    kept = []
    patched.model.norm.register_forward_hook(lambda module, inputs, hidden: kept.append(hidden))
    output = patched(**batch(device))
    kept[0].zero_()
    assert_same_logits(output.logits, stock(**batch(device)).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_mode_of_the_call_decides_on_gradients(mode, device):
    def loss_of(output):
        with mode():
            output.logits.argmax(-1)
        return OBJECTIVES["both"](output)

    stock, patched = pair("Granite", device)
    assert_same_step(stock, patched, batch(device), loss_of=loss_of)
    with mode(), FormedLogits() as formed:
        output = patched(**batch(device))
    assert not formed.any and not output.logits.requires_grad
    assert_same_logits(output.logits, stock(**batch(device)).logits)


def test_deferred_logits_keep_autocast_and_pass_through_accelerate(device):
    with torch.autocast(device.type, torch.bfloat16):
        stock, patched = pair("Granite", device)
        expected, found, widened = (model(**batch(device)) for model in (stock, patched, patched))
    with FormedLogits() as formed:
        widened = convert_to_fp32(widened)
    assert not formed.any
    assert_same_logits(found.logits, expected.logits, share=2**-5)
    torch.testing.assert_close(widened.logits, found.logits.float(), rtol=0, atol=0)


def take_a_step(model, output):
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()


WRITES = {
    "step": take_a_step,
    "pruning": lambda model, _: model.lm_head.weight.data[:, 16:].zero_(),
    "one element": lambda model, _: model.lm_head.weight.data[77, 13].add_(0.01),
    "one class's sign": lambda model, _: model.lm_head.weight.data[5].neg_(),
    "swapped columns": lambda model, _: model.lm_head.weight.data.copy_(model.lm_head.weight.data.flip(1)),
    "freed": lambda model, _: model.lm_head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_logits_of_an_overwritten_head_are_refused(write, dtype, device):
    _, patched = pair("Llama", device, dtype)
    output = patched(**batch(device))
    WRITES[write](patched, output)
    for read in (lambda: walked(output).sum(), lambda: output.logits):
        with pytest.raises(RuntimeError, match="skip_logits=False"):
            read()


CHANGES = {
    "bias": lambda model, _: model.lm_head.bias.data.add_(1),
    "new data": lambda model, _: setattr(model.lm_head.weight, "data", 2 * model.lm_head.weight.data),
    "new head": lambda model, _: setattr(model, "lm_head", torch.nn.Identity()),
    "hook": lambda model, _: model.lm_head.register_forward_hook(lambda _, args, logits: 2 * logits),
    "config": lambda model, _: setattr(model.config, "logits_scaling", 1.0),
    "dtype": lambda model, _: model.bfloat16(),
    "hidden states": lambda _, output: output.hidden_states[-1].data.zero_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_later_changes_do_not_reach_the_logits(change, device):
    def logits(model):
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, model.vocab_size, device=device))
        output = model(**batch(device), output_hidden_states=True)
        CHANGES[change](model, output)
        return output.logits

    expected, found = map(logits, pair("Granite", device))
    assert_same_logits(found, expected)


def halved(gradient):
    return gradient / 2


def hooked(read, hook):
    return lambda output: read(output).register_hook(hook)


def by_name(output):
    return output.logits


def hooked_between_reads(output):
    """Either tensor may be the one that is hooked, and the other the one that is used."""
    early = walked(output)
    late = output.logits
    early.register_hook(halved)
    late.register_hook(torch.neg)
    return early.square().mean() + late.sin().mean()


def used_and_then_hooked(output):
    term = walked(output).square().mean()
    output.logits.register_hook(halved)
    return term


def written_and_then_hooked(output):
    masked_in_place(walked(output))
    output.logits.register_hook(halved)
    return output.logits.square().mean()


def hooked_and_then_written(output):
    output.logits.register_hook(halved)
    return masked_in_place(output.logits).square().mean()


INTERVENTIONS = {
    "zero": hooked(by_name, lambda gradient: gradient * 0),
    "in place": hooked(by_name, lambda gradient: gradient.clamp_(-0.01, 0.01)),
    "walked": hooked(walked, halved),
    "node": lambda output: output.logits.grad_fn.register_prehook(lambda gradients: (halved(gradients[0]),)),
    "between reads": hooked_between_reads,
    "used first": used_and_then_hooked,
    "written first": written_and_then_hooked,
    "written later": hooked_and_then_written,
}


@pytest.mark.parametrize("intervention", INTERVENTIONS)
def test_a_hook_on_the_logits_acts_on_the_gradient_of_the_loss(intervention, device):
    def loss_of(output):
        loss = 3 * output.loss
        term = INTERVENTIONS[intervention](output)
        return loss + term if isinstance(term, torch.Tensor) else loss

    assert_same_step(*pair("Gemma2", device), batch(device) | {"num_items_in_batch": torch.tensor(7)}, loss_of=loss_of)


def retained(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def kept_by_a_hook(loss, logits):
    kept = []
    logits.register_hook(kept.append)
    loss.backward()
    return kept[0]


def as_an_input(loss, logits):
    loss.backward(inputs=[logits])
    return logits.grad


@pytest.mark.parametrize("read", [by_name, walked])
@pytest.mark.parametrize("ask", [retained, kept_by_a_hook, as_an_input, lambda *pair: torch.autograd.grad(*pair)[0]])
def test_the_gradient_of_the_logits_outlasts_the_step(ask, read, device):
    def results(model):
        output = model(**batch(device))
        gradient = ask(output.loss, read(output))
        model.lm_head.weight.data.zero_()
        return {"logits": gradient} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    expected, found = map(results, pair("Granite", device))
    assert_close(found, expected)


def test_logits_that_are_only_read_cost_the_backward_pass_nothing(device):
    output = pair("Granite", device)[1](**batch(device))
    output.logits.argmax(-1)
    with FormedLogits() as formed:
        output.loss.backward(retain_graph=True)
        output.loss.backward()
    assert not formed.any
    with pytest.raises(RuntimeError, match="retain_graph"):
        output.loss.backward()


def test_the_loss_does_not_keep_the_logits(device):
    output = pair("Granite", device)[1](**batch(device))
    loss, memory = output.loss, weakref.ref(output.logits.untyped_storage())
    del output
    assert memory() is None
    loss.backward()


def test_the_gradient_of_the_logits_refuses_a_second_derivative(device):
    _, patched = pair("Granite", device)
    output = patched(**batch(device))
    for of, by in [(output.loss, output.logits), (output.logits.sum(), patched.lm_head.weight)]:
        with pytest.raises(NotImplementedError, match="unpatch"):
            torch.autograd.grad(of, by, create_graph=True)
