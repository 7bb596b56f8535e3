"""torch.compile, CUDA graphs, and torch's wrappers for several processes."""

import kernary
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import convert_to_fp32
from tiny_models import LAYERS, OBJECTIVES, FormedLogits, assert_close, assert_same_step, batch, build, pair, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.models.granite import modeling_granite


@pytest.fixture
def graphs():
    """A backend that records the names of the fused ops in each graph."""

    def backend(graph, _):
        targets = (str(node.target).split(".") for node in graph.graph.nodes)
        backend.ops.append({parts[1] for parts in targets if parts[0] == "kernary"})
        return graph

    backend.ops = []
    torch.compiler.reset()
    yield backend
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["Granite", "Gemma2", "Phi3"])
def test_a_whole_model_compiles_to_one_graph(name, device, graphs):
    stock, patched = pair(name, device, num_hidden_layers=1, use_cache=False)
    patched.compile(backend=graphs, fullgraph=True)
    assert_same_step(stock, patched, batch(device))
    gate = "geglu" if name == "Gemma2" else "swiglu"
    assert graphs.ops == [{"rms_norm", "add_rms_norm", "rope", gate, "linear_cross_entropy", "fingerprint"}]


@pytest.mark.parametrize(
    ("name", "head", "op"), [("Mixtral", "ForCausalLM", "experts"), ("Bert", "ForMaskedLM", "add_layer_norm")]
)
def test_experts_and_an_encoder_compile_to_one_graph(name, head, op, device, graphs):
    stock, patched = pair(name, device, head=head, num_hidden_layers=1, use_cache=False)
    patched.compile(backend=graphs, fullgraph=True)
    assert_same_step(stock, patched, batch(device))
    assert [op in ops for ops in graphs.ops] == [True]


def test_a_compiled_backward_pass_and_its_logits(device):
    stock, patched = pair("Granite", device, num_hidden_layers=1, use_cache=False)
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(stock, patched, batch(device))
    assert_same_step(stock, patched, batch(device), loss_of=OBJECTIVES["both"])
    assert_same_step(stock, patched, batch(device), loss_of=lambda output: list(output.values())[1].square().mean())
    output = patched(**batch(device))
    patched.lm_head.weight.data[3, 7] += 1
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        _ = output.logits


def test_compiled_code_sees_a_helper_replaced_and_leaves_the_logits_unformed(graphs, monkeypatch):
    stock, patched = (model.bfloat16() for model in pair("Granite", "cpu", num_hidden_layers=1, use_cache=False))
    as_in_trainer = torch.compile(lambda **inputs: convert_to_fp32(patched(**inputs)), backend=graphs, fullgraph=True)
    as_in_trainer(**batch("cpu"))
    monkeypatch.setattr(modeling_granite, "rotate_half", lambda x: x.flip(-1))
    output = as_in_trainer(**batch("cpu"))
    assert ["rope" in ops for ops in graphs.ops] == [True, False]
    with FormedLogits() as formed:
        found = output.logits
    assert formed.any
    assert_close({"logits": found}, {"logits": stock(**batch("cpu")).logits.float()}, share=2**-5)


@pytest.mark.parametrize(
    "read", [lambda output: output.logits, lambda output: [*output.values()][1], lambda output: [*output.items()][1][1]]
)
def test_logits_can_be_read_inside_compiled_code(read, graphs):
    def spread(model):
        return read(model(**inputs)).std()

    inputs = batch("cpu")
    stock, patched = pair("Granite", "cpu", num_hidden_layers=1, use_cache=False)
    torch.testing.assert_close(torch.compile(spread, backend=graphs, fullgraph=True)(patched), spread(stock))


def test_logits_that_compiled_code_returns_have_gradients(graphs):
    stock, patched = pair("Granite", "cpu", num_hidden_layers=1, use_cache=False)
    inputs = batch("cpu")
    found = torch.compile(lambda: patched(**inputs).logits, backend="aot_eager", fullgraph=True)()
    gradients = [
        torch.autograd.grad(logits.square().mean(), model.lm_head.weight)
        for model, logits in ((patched, found), (stock, stock(**inputs).logits))
    ]
    torch.testing.assert_close(*gradients)


def test_a_hook_on_logits_within_compiled_code_is_refused_with_a_way_out(graphs):
    def loss_of(model, **options):
        output = model(**inputs, **options)
        loss = output.loss
        output.logits.register_hook(lambda gradient: gradient / 2)
        return loss

    inputs, compiled = batch("cpu"), torch.compile(loss_of, backend=graphs)
    stock, patched = pair("Granite", "cpu", num_hidden_layers=1, use_cache=False)
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        compiled(patched)
    found = torch.autograd.grad(compiled(patched, skip_logits=False), patched.lm_head.weight)
    torch.testing.assert_close(found, torch.autograd.grad(loss_of(stock), stock.lm_head.weight))


def test_lazy_logits_can_be_passed_to_compiled_code(graphs):
    objective = torch.compile(lambda logits: logits.square().mean(), backend="aot_eager")
    assert_same_step(*pair("Granite", "cpu"), batch("cpu"), loss_of=lambda output: objective([*output.values()][1]))


def test_blocks_share_compiled_code_but_not_with_unpatched_ones(graphs):
    stock, patched = pair("Granite", "cpu", use_cache=False)
    for block in (*stock.model.layers, *patched.model.layers):
        block.compile(backend=graphs, fullgraph=True)
    assert_same_step(stock, patched, batch("cpu"))
    assert graphs.ops == [{"rms_norm", "add_rms_norm", "rope", "swiglu"}, set()]


def test_a_step_replays_from_a_cuda_graph_with_new_labels(cuda):
    stock, patched = pair("Granite", cuda, use_cache=False)
    inputs = batch(cuda, length=96)
    # transformers reads a mask of two dimensions back from the device, and takes one of four as it is.
    inputs["attention_mask"] = torch.ones(2, 1, 96, 96, dtype=torch.bool, device=cuda).tril()
    inputs["labels"][:, :40] = -100

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(patched, inputs)
    patched.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss = patched(**inputs).loss
        loss.backward()

    inputs["labels"].copy_(inputs["input_ids"])
    graph.replay()
    found = {"loss": loss.detach()} | {name: each.grad for name, each in patched.named_parameters()}
    assert_close(found, step(stock, inputs))


@pytest.fixture
def one_process():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp(one_process, calls):
    stock, patched = pair("Granite", "cpu", tie_word_embeddings=True)
    wrapped = torch.nn.parallel.DistributedDataParallel(patched, find_unused_parameters=True)
    for _ in range(2):
        found = {name.removeprefix("module."): each for name, each in step(wrapped, batch("cpu")).items()}
        assert_close(found, step(stock, batch("cpu")))
    assert calls["linear_cross_entropy"] == 2


@pytest.mark.parametrize("patch_first", [False, True])
def test_fsdp(patch_first, one_process, calls):
    stock, patched = build("Granite", "cpu"), build("Granite", "cpu")
    if patch_first:
        kernary.patch(patched)
    mesh = init_device_mesh("cpu", (1,))
    for module in (*patched.model.layers, patched):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    if not patch_first:
        assert not kernary.patch(patched).left
    found = {name: each if name == "loss" else each.full_tensor() for name, each in step(patched, batch("cpu")).items()}
    assert_close(found, step(stock, batch("cpu")))
    assert (calls["linear_cross_entropy"], calls["add_rms_norm"]) == (1, LAYERS)
