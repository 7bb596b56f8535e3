"""transformers' own `from_pretrained`: quantizing while it loads, hub names and `device_map`."""

import copy
import subprocess
import sys
import weakref

import huggingface_hub
import kernary
import peft
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_submodules
from fp6_models import SIZES, TOKENS, assert_close, gpt2, llama, logits, mamba, mixtral, t5, with_lora
from kernary import Fp6Config
from kernary._ops import fp6
from kernary._transformers.placeholders import Placeholder
from op_cases import assert_same
from test_checkpoint import fp6_layers
from test_fp6_peft import ADAPTERS, loss_and_gradients, trainable
from test_fp6_saving import assert_loads_back, assert_same_model
from transformers import AutoModelForCausalLM, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import compute_module_sizes

load = AutoModelForCausalLM.from_pretrained


def saved(model, folder):
    """With biases, and with weights that FP6 must round."""
    with torch.no_grad():
        for param in model.parameters():
            param.add_(0.01 * torch.randn_like(param))
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


def quantized_after(model, **options):
    kernary.quantize(model, **options)
    return model


@pytest.fixture(params=["floats", "checkpoint"])
def source(request, tmp_path):
    """Makes of a model the arguments that load it in FP6, and what they should give."""

    def arguments_and_model(model):
        folder = saved(model, tmp_path / "source")
        kernary.quantize(model)
        if request.param == "floats":
            return {"pretrained_model_name_or_path": folder, "quantization_config": Fp6Config()}, model
        model.save_pretrained(folder := tmp_path / "fp6", max_shard_size="100KB")
        return {"pretrained_model_name_or_path": folder}, model

    return arguments_and_model


@pytest.fixture
def unread(monkeypatch):
    monkeypatch.setattr(core_model_loading, "spawn_materialize", lambda *_, **__: pytest.fail("a tensor was read"))


def neox():
    """transformers renames its head."""
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (llama, torch.float32, {}),
        (llama, torch.bfloat16, {"format": "e3m2", "scales": "channel"}),
        (llama, torch.float16, {"scale_rule": "floor", "exclude": ["*.0.mlp", "*.q_proj"]}),
        (lambda: llama(intermediate_size=50, mlp_bias=True, tie_word_embeddings=True), torch.float32, {}),
        (gpt2, torch.bfloat16, {}),
        (t5, torch.float16, {}),
        (mixtral, torch.float32, {}),
        (mamba, torch.float32, {}),
        (neox, torch.float32, {}),
    ],
)
def test_quantizing_while_loading_gives_the_bits_of_quantizing_after(make, dtype, options, device, tmp_path):
    kind, folder = type(model := make()), saved(model, tmp_path / "floats")
    expected = quantized_after(kind.from_pretrained(folder, dtype=dtype, device_map=device), **options)
    found, report = kind.from_pretrained(
        folder, dtype=dtype, device_map=device, quantization_config=Fp6Config(**options), output_loading_info=True
    )
    assert not any(report.values()) and not any(module.training for module in found.modules())
    assert {tensor.device for tensor in (*found.parameters(), *found.buffers())} == {device}
    assert_same_model(found, expected)
    assert_same([logits(found)], [logits(expected)])
    files = []
    for each in (found, expected):
        each.save_pretrained(folder := tmp_path / str(len(files)))
        files.append({path.name: path.read_bytes() for path in folder.glob("*.json")})
    assert files[0] == files[1]
    assert_same_model(kind.from_pretrained(tmp_path / "0", device_map=device), expected)
    assert kernary.dequantize(found) == kernary.dequantize(expected)
    assert trainable(found).keys() == trainable(expected).keys()
    assert_same_model(found, expected)


def test_weights_that_transformers_splits_are_quantized(device, tmp_path):
    model = transformers.NomicBertModel(transformers.NomicBertConfig(**SIZES))
    assert any(len(rule.target_patterns) == 3 for rule in get_model_conversion_mapping(model))
    found = type(model).from_pretrained(saved(model, tmp_path), quantization_config=Fp6Config(), device_map=device)
    assert_same_model(found, quantized_after(model))


def test_a_weight_that_the_files_lack_is_drawn_and_quantized(tmp_path):
    folder, models = saved(llama(), tmp_path), []
    for options in ({}, {"quantization_config": Fp6Config()}):
        torch.manual_seed(0)
        models.append(load(folder, num_hidden_layers=3, **options))
    assert_same_model(models[1], quantized_after(models[0]))


def test_tied_layers_stay_tied_and_in_floats(tmp_path):
    class Tied(transformers.LlamaForCausalLM):
        _tied_weights_keys = {"model.layers.1.mlp.up_proj.weight": "model.layers.0.mlp.up_proj.weight"}  # noqa: RUF012

    folder = saved(llama(Tied, tie_word_embeddings=True), tmp_path)
    found = Tied.from_pretrained(folder, quantization_config=Fp6Config())
    assert found.model.layers[0].mlp.up_proj.weight is found.model.layers[1].mlp.up_proj.weight
    assert_same_model(found, quantized_after(Tied.from_pretrained(folder)))


def test_a_dict_a_state_dict_and_an_adapters_folder_serve_too(tmp_path):
    folder, config = saved(model := llama(), tmp_path / "base"), {"quant_method": "kernary", "format": "e3m2"}
    found = type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), quantization_config=config
    )
    assert_same_model(found, quantized_after(model, format="e3m2"))
    adapted = with_lora(load(folder), init_lora_weights=False)
    adapted.save_pretrained(tmp_path / "adapter")
    found = load(tmp_path / "adapter", quantization_config=Fp6Config().to_dict())
    assert len(fp6_layers(found)) == 14
    assert_close(logits(found), logits(quantized_after(adapted)))


def test_each_weight_is_quantized_on_its_device_and_freed_before_the_next(device, tmp_path, monkeypatch):
    folder, stock, seen, held = saved(llama(), tmp_path), fp6.quantize, [], []
    read = core_model_loading._materialize_copy

    def reading(*arguments):
        seen.append(weakref.ref((tensor := read(*arguments)).untyped_storage()))
        return tensor

    def quantizing(weight, *arguments):
        held.append((weight.device, sum(storage.nbytes() for ref in seen if (storage := ref()) is not None)))
        return stock(weight, *arguments)

    monkeypatch.setattr(core_model_loading, "_materialize_copy", reading)
    monkeypatch.setattr(fp6, "quantize", quantizing)
    model = load(folder, quantization_config=Fp6Config(), device_map=device, dtype=torch.bfloat16)
    left, largest = sum(param.nbytes for param in model.parameters()), 2 * 64 * 128
    assert len(held) == 14 and all(place == device and left / 2 < size <= left + largest for place, size in held)


def test_a_gpu_never_holds_the_model_in_16_bits(source, cuda):
    arguments, _ = source(model := llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=8).bfloat16())
    in_floats = sum(2 * model.get_submodule(name).weight.numel() for name in fp6_layers(model))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert load(**arguments, device_map=cuda).device == cuda
    assert torch.cuda.max_memory_allocated() - before < 0.6 * in_floats


@pytest.mark.parametrize("spelling", ["type", "dict", "auto", "sequential", "context"])
def test_every_spelling_of_one_device(spelling, source, device):
    arguments, expected = source(llama())
    key = device.index if device.type == "cuda" else "cpu"
    if spelling == "context":
        with device:
            found = load(**arguments)
    else:
        device_map = {"type": device.type, "dict": {"": key}}.get(spelling, spelling)
        found = load(**arguments, device_map=device_map, max_memory={key: "1GB"})
    assert {tensor.device for tensor in (*found.parameters(), *found.buffers())} == {device}
    assert_same_model(found, expected)


def test_a_hub_name_loads(source, device, tmp_path, monkeypatch):
    arguments, expected = source(llama())
    repository, commit = tmp_path / "hub/models--someone--tiny", "0" * 40
    for part in ("refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for file in arguments.pop("pretrained_model_name_or_path").iterdir():
        (repository / "snapshots" / commit / file.name).symlink_to(file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_model(load("someone/tiny", **arguments, cache_dir=tmp_path / "hub", device_map=device), expected)


@pytest.mark.parametrize("kind", [transformers.LlamaForCausalLM, transformers.LlamaModel])
def test_auto_plans_with_the_sizes_in_fp6(kind, source, device, monkeypatch):
    arguments, expected = source(llama(hidden_size=256, intermediate_size=512, num_hidden_layers=4, vocab_size=512))
    expected, plans = expected if kind is type(expected) else expected.model, []
    size = sum(tensor.nbytes for tensor in (*expected.parameters(), *expected.buffers()))

    def planning(*given, **options):
        plans.append((sizes := compute_module_sizes(*given, **options))[0][""])
        return sizes

    monkeypatch.setattr("transformers.integrations.accelerate.compute_module_sizes", planning)
    key = device.index if device.type == "cuda" else "cpu"
    assert_same_model(kind.from_pretrained(**arguments, device_map="auto", max_memory={key: 2 * size}), expected)
    assert plans[0] == pytest.approx(size, rel=0.01)
    with pytest.raises(ValueError, match=r"`device_map` offloads .* to 'disk'"):
        kind.from_pretrained(**arguments, device_map="auto", max_memory={key: size})


@pytest.fixture
def two_places(device, monkeypatch):
    """accelerate offloads to "cpu", but runs what is on any other spelling of it."""
    if device.type == "cuda":
        return "cuda:0", "cuda:1" if torch.cuda.device_count() > 1 else torch.device("cpu")
    # A CPU tensor keeps no index, so accelerate is made to take the steps of a move without one.
    monkeypatch.setattr("accelerate.utils.modeling.normalize_device", lambda _: "cpu")
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda *_: False)
    return "cpu:0", "cpu:1"


def spread(first, second):
    parts = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    return parts | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)


def test_a_model_over_two_devices_runs_saves_and_dequantizes(source, device, two_places, tmp_path):
    arguments, expected = source(llama(mlp_bias=True))
    found = load(**arguments, device_map=spread(*two_places))
    assert found.hf_device_map == spread(*two_places)
    for block, place in zip(found.model.layers, two_places, strict=True):
        layer = block.mlp.up_proj
        assert layer.packed.device == layer.bias.device == torch.empty(0, device=place).device
        assert layer(torch.ones(64)).device == layer.packed.device
    assert_same_model(found, expected)
    for each in (found, copy.deepcopy(found)):
        assert_close(logits(each), logits(expected))
    generated = [each.generate(TOKENS.to(each.device), max_new_tokens=3).tolist() for each in (found, expected)]
    assert generated[0] == generated[1]
    found.save_pretrained(tmp_path / "saved")
    assert_loads_back(expected, tmp_path / "saved")
    unhooked = copy.deepcopy(found)
    remove_hook_from_submodules(unhooked)
    for each in (found, unhooked.to(device)):
        assert len(kernary.dequantize(each)) == 14
        assert_close(logits(each), logits(expected))


def test_a_nested_map_widens_no_placeholder(source, device, two_places, monkeypatch):
    (arguments, expected), (first, second) = source(llama()), two_places
    stock, sizes = Placeholder.to, []

    def moving(*given, **options):
        sizes.append((moved := stock(*given, **options)).untyped_storage().nbytes())
        return moved

    monkeypatch.setattr(Placeholder, "to", moving)
    found = load(**arguments, device_map={"model": first, "model.layers.1": second, "lm_head": first})
    assert set(sizes) == {4}
    assert_same_model(found, expected)
    # With such a map, not even a stock model runs on two real devices.
    if device.type == "cpu":
        assert_close(logits(found), logits(expected))


@pytest.mark.parametrize("is_spread", [False, True], ids=["one", "two"])
@pytest.mark.parametrize("kind", ["lora", "dora", "ia3"])
def test_an_adapter_trains_on_what_was_loaded(kind, is_spread, source, device, two_places, tmp_path):
    (arguments, base), config = source(llama()), ADAPTERS[kind][1]
    arguments["device_map"] = spread(*two_places) if is_spread else device
    kernary.dequantize(base)
    model, reference = peft.get_peft_model(load(**arguments), config()), peft.get_peft_model(base, config())
    assert trainable(model).keys() == trainable(reference).keys()
    with torch.no_grad():
        for name, param in trainable(reference).items():
            trainable(model)[name].copy_(param.normal_(std=0.1))
    assert_close(loss_and_gradients(model), loss_and_gradients(reference), check_device=False)
    model.save_pretrained(tmp_path / "adapter")
    assert_close(logits(peft.PeftModel.from_pretrained(load(**arguments), tmp_path / "adapter")), logits(reference))


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ({"model": "cpu", "lm_head": "disk"}, "`lm_head` to 'disk'"),
        ({"": "disk"}, "the model to 'disk'"),
        ({"model": 0, "lm_head": "cpu"}, "`lm_head` to 'cpu'"),
    ],
)
def test_offloading_is_refused_before_anything_is_read(device_map, message, source, unread):
    with pytest.raises(ValueError, match=f"`device_map` offloads {message}"):
        load(**source(llama())[0], device_map=device_map)


def test_sharding_is_refused_before_anything_is_read(source, unread):
    arguments, model = source(llama())
    config = transformers.AutoConfig.from_pretrained(arguments["pretrained_model_name_or_path"])
    config.distributed_config = transformers.distributed.DistributedConfig(tp_size=2)
    with pytest.raises(ValueError, match="cannot be sharded"):
        type(model).from_pretrained(**arguments, config=config)


def test_a_bad_config_is_refused_before_anything_is_read(tmp_path, unread):
    folder = saved(llama(), tmp_path)
    for options, message in [
        ({"format": "e4m3"}, "`format` is 'e4m3', but must be"),
        ({"scales": "channel", "scale_rule": "even"}, "`scale_rule` is for block scales"),
        ({"exclude": ["nothing"]}, "`exclude` has 'nothing'"),
        ({"exclude": "model"}, "no linear layer to quantize"),
        ({"calibration": "text"}, "has 'calibration', but may have only"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(folder, quantization_config={"quant_method": "kernary"} | options)
    with pytest.raises(TypeError, match="`exclude` is None, but must be"):
        Fp6Config(exclude=None)
    with pytest.raises(kernary.UnsupportedError, match="`device_map` has meta, which cannot quantize"):
        load(folder, quantization_config=Fp6Config(), device_map="meta")


def test_a_bad_weight_is_named(device, tmp_path):
    model, options = llama(), {"quantization_config": Fp6Config(), "device_map": device}
    with pytest.raises(ValueError, match=r"gate_proj\.weight` has shape \[128, 64\], but the model needs \[96, 64\]"):
        load(saved(model, tmp_path), intermediate_size=96, **options)
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = torch.inf
    with pytest.raises(ValueError, match=r"cannot quantize model\.layers\.0\.mlp\.up_proj"):
        load(saved(model, tmp_path), **options)


def test_a_config_that_has_no_effect_is_reported(tmp_path):
    config = transformers.AutoConfig.from_pretrained(saved(model := llama(), tmp_path / "floats"))
    config.quantization_config = Fp6Config().to_dict()
    with pytest.warns(UserWarning, match="no weight is stored so"):
        load(tmp_path / "floats", config=config)
    quantized_after(model).save_pretrained(tmp_path / "fp6")
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        assert_same_model(load(tmp_path / "fp6", quantization_config=Fp6Config(format="e3m2")), model)


def test_kernary_may_be_imported_after_transformers_models():
    check = "import transformers.modeling_utils as m, kernary; assert 'kernary' in m.ALL_ATTENTION_FUNCTIONS"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_models_own_config_loads_its_folder(tmp_path):
    model = load(saved(quantized_after(llama()), tmp_path))
    assert_same_model(load(tmp_path, config=model.config), model)


def test_experts_refuse_to_round_their_activations():
    stack = quantized_after(mixtral()).model.layers[0].mlp.experts.down_proj
    with pytest.raises(ValueError, match=r"`activations` is .*, but must be None"):
        stack.activations = ("e2m3", "even")
