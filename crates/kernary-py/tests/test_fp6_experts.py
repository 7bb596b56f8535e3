"""Mixtures of experts in FP6. The reference is the same model with the rounded weights in floats."""

import copy
import pickle
import warnings

import kernary
import peft
import pytest
import torch
import transformers
from fp6_models import SIZES, TOKENS, assert_close, build, logits, mixtral
from safetensors.torch import load_file, save_file
from test_checkpoint import save_model
from test_fp6_saving import assert_loads_back, assert_same_model
from tiny_models import assert_same_step, step
from transformers import AutoModelForCausalLM

OPTIONS = SIZES | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "head_dim": 16, "initializer_range": 0.1}


def qwen3():
    """With more than ten experts, their names sort otherwise than their numbers."""
    config = transformers.Qwen3MoeConfig(**OPTIONS, num_experts=12, moe_intermediate_size=32)
    return build(transformers.Qwen3MoeForCausalLM, config)


def gpt_oss():
    """Its stacks are transposed and have biases, and its gate is interleaved and clamped."""
    model = build(transformers.GptOssForCausalLM, transformers.GptOssConfig(**OPTIONS, num_local_experts=4))
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(0, 2)
    return model


def nemotron():
    """It has no gate."""
    sizes = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "n_routed_experts": 4}
    options = {name: value for name, value in OPTIONS.items() if name != "num_hidden_layers"}
    config = transformers.NemotronHConfig(**options, **sizes, layers_block_type=["moe", "attention", "moe"])
    return build(transformers.NemotronHForCausalLM, config)


each_model = pytest.mark.parametrize("make", [mixtral, qwen3, gpt_oss, nemotron])
each_scheme = pytest.mark.parametrize("scales", ["block", "channel"])


def float_stacks(model):
    return [name for name, each in model.named_parameters() if each.dim() == 3 and "experts" in name]


def pair(make, device, **options):
    """A quantized model, and its reference."""
    model = make().to(device)
    stacks, names = float_stacks(model), kernary.quantize(model, **options)
    assert len(stacks) == 4 and set(stacks) <= set(names) and not float_stacks(model)
    dense = copy.deepcopy(model)
    assert kernary.dequantize(dense) == names
    return model, dense


def batch(device):
    return {"input_ids": TOKENS.to(device), "labels": TOKENS.to(device), "use_cache": False}


@each_scheme
@each_model
def test_dequantizing_gives_the_original_model_with_rounded_experts(make, scales, device):
    original, (model, dense) = make().to(device), pair(make, device, scales=scales)
    assert list(map(type, dense.modules())) == list(map(type, original.modules()))
    for (name, found), (known, weight) in zip(dense.named_parameters(), original.named_parameters(), strict=True):
        assert name == known and found.requires_grad and found.is_contiguous()
        if name in float_stacks(original):
            assert 0.01 < (found - weight).norm() / weight.norm() < 0.04
    assert_close(logits(model), logits(dense))


@each_scheme
@each_model
def test_gradients_reach_the_input_the_router_and_the_biases(make, scales, device):
    model, dense = pair(make, device, scales=scales)
    trained = dict(model.named_parameters())
    assert any(name.endswith(("gate.weight", "router.weight")) for name in trained)
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_(name in trained)
    assert_same_step(dense, model, batch(device), loss_of=lambda output: output.logits.square().mean())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("casts", [False, True], ids=["cast", "autocast"])
def test_experts_multiply_in_16_bits(dtype, casts, device):
    experts, dense = (each.model.layers[0].mlp.experts for each in pair(gpt_oss, device))
    x, scores = torch.randn(9, 64, device=device), torch.rand(9, 2, device=device)
    index, given = torch.randint(4, (9, 2), device=device), (x if casts else x.to(dtype)).clone().requires_grad_()
    with torch.autocast(device.type, dtype, enabled=casts):
        found = (experts if casts else experts.to(dtype))(given, index, scores)
    expected = dense(x.requires_grad_(), index, scores)
    assert found.dtype == given.dtype
    (found.float().square().sum() + expected.square().sum()).backward()
    for near, exact in [(found, expected), (given.grad, x.grad)]:
        assert 0 < (near - exact).norm() / exact.norm() < 4 * torch.finfo(dtype).eps


@each_scheme
@each_model
def test_a_saved_model_loads_with_its_experts_in_fp6(make, scales, device, tmp_path):
    model, _ = pair(make, device, scales=scales)
    model.save_pretrained(tmp_path)
    assert_loads_back(model, tmp_path)
    assert not float_stacks(type(model.base_model).from_pretrained(tmp_path, device_map=device))
    for target in (make().to(device), pair(make, device, format="e3m2")[0]):
        kernary.load_checkpoint(target, tmp_path)
        assert_same_model(target, model)


@each_scheme
@pytest.mark.parametrize("make", [mixtral, qwen3, nemotron])
def test_a_matrix_for_each_expert_stays_in_fp6(make, scales, device, tmp_path):
    dense = save_model(make(), tmp_path, scales, lambda name: ".experts." in name)
    assert any(".experts.1." in name for name in load_file(tmp_path / "model.safetensors"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = kernary.from_pretrained(AutoModelForCausalLM, tmp_path, device=device)
    assert not float_stacks(model)
    assert_close(logits(model), logits(dense))
    kernary.dequantize(model)
    assert_same_model(model, dense)


@each_model
def test_quantizing_experts_while_loading_gives_the_same_bits(make, device, tmp_path):
    make().save_pretrained(tmp_path)
    found = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=kernary.Fp6Config(), device_map=device)
    assert_same_model(found, pair(make, device)[0])


def test_a_file_with_one_stack_of_two_in_fp6_is_refused(tmp_path):
    pair(mixtral, "cpu")[0].save_pretrained(tmp_path)
    tensors, stack = load_file(file := tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    kept = {name: tensor.clone() for name, tensor in tensors.items() if not name.startswith(stack)}
    save_file(kept | {stack: torch.zeros(2, 64, 128)}, file)
    with pytest.raises(ValueError, match=r"gate_up_proj\.weight` is in FP6 .* their other weight is not"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"has `{stack}`, but the model does not"):
        kernary.load_checkpoint(mixtral(), tmp_path)


@pytest.mark.parametrize("pattern", ["*.0.mlp.experts", "*.0.*.down_proj", "*.0.mlp"])
def test_excluded_experts_keep_both_weights(pattern):
    kernary.quantize(model := mixtral(), exclude=[pattern])
    assert float_stacks(model) == [f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]


def test_experts_with_an_unknown_gate_are_left():
    experts = mixtral().model.layers[0].mlp.experts
    experts.act_fn = torch.nn.Softsign()
    with pytest.raises(ValueError, match="`gate_up_proj` is left, since its gate is unknown"):
        kernary.quantize(experts)


def test_one_stack_cannot_be_dequantized_alone():
    with pytest.raises(ValueError, match="the module that holds both"):
        kernary.dequantize(pair(mixtral, "cpu")[0].model.layers[0].mlp.experts.down_proj)


def test_calibration_leaves_experts_their_nearest_codes():
    found, expected = (pair(mixtral, "cpu", calibration=data)[0] for data in ([TOKENS], None))
    assert_same_model(found.model.layers[1].mlp, expected.model.layers[1].mlp)


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("make", [mixtral, qwen3, gpt_oss])
def test_a_patched_model_generates_the_same_tokens(make, is_patched_first, device, monkeypatch):
    model, dense = make().to(device), pair(make, device)[1]
    for change in [kernary.quantize, kernary.patch][:: -1 if is_patched_first else 1]:
        change(model)
    assert not float_stacks(model)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    options = {"inputs": TOKENS[:2, :5].to(device), "min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    assert model.generate(**options).tolist() == dense.generate(**options).tolist()
    # gpt-oss has no SDPA, which the graph needs.
    assert bool(replays) == (device.type == "cuda" and make is not gpt_oss)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(logits(twin), logits(dense))


def test_experts_compile_to_one_graph(device):
    experts = pair(gpt_oss, device)[0].model.layers[0].mlp.experts
    index, scores = torch.randint(4, (9, 2), device=device), torch.rand(9, 2, device=device)
    x, results = torch.randn(9, 64, device=device, requires_grad=True), []
    for run in (experts, torch.compile(experts, backend="aot_eager", fullgraph=True)):
        y = run(x, index, scores)
        results.append((y, torch.autograd.grad(y.square().sum(), [x, experts.down_proj_bias])))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_adapters_train_through_fp6_experts(device):
    models = []
    for base in pair(qwen3, device):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(base, config))
    assert len(step(models[0], batch(device))) == 9
    assert_same_step(*models, batch(device))
