"""A tiny Granite, its tokenizer and data, and short runs of TRL's trainers on them."""

import os
from collections import Counter
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from kernary import functional

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

VOCABULARY = 131
OPTIONS = {
    "Granite": {"logits_scaling": 0.5, "residual_multiplier": 0.5, "tie_word_embeddings": True},
    "Gemma2": {"head_dim": 8, "final_logit_softcapping": 1.5},
    "Llama": {},
}
# Each is far enough from its default to show in three steps.
ADAMW = {"optim": "adamw_torch", "learning_rate": 0.02, "weight_decay": 0.5, "adam_beta1": 0.6, "adam_beta2": 0.7}
ADAMW |= {"adam_epsilon": 1e-3, "lr_scheduler_type": "cosine", "max_steps": 3}


def build(name="Granite", seed=0, width=16, **options):
    sizes = {"hidden_size": width, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": None, "eos_token_id": 2}
    rest = {"num_hidden_layers": 1, "initializer_range": 0.2, "use_cache": False}
    config = getattr(transformers, f"{name}Config")(**sizes | tokens | rest | OPTIONS[name] | options)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{each}>": each for each in range(VOCABULARY)}, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<1>", eos_token="<2>")


def sequences(seed, count=8):
    """Of different lengths. Each token comes twice, so that a model with a tied head gets some right."""
    tokens = torch.randint(3, VOCABULARY, (count, 5), generator=torch.Generator().manual_seed(seed))
    return [row[: 4 + index % 6] for index, row in enumerate(tokens.repeat_interleave(2, dim=1).tolist())]


def texts(seed):
    return ["".join(f" <{token}>" for token in row) for row in sequences(seed)]


def dataset(**columns):
    datasets = pytest.importorskip("datasets")
    # Without a fingerprint, datasets pickles the table, which fails where pyarrow is outside site-packages.
    return datasets.Dataset(datasets.table.InMemoryTable.from_pydict(columns), fingerprint="-".join(columns))


def arguments(folder, device, **options):
    steps = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.2}
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    plain = {"bf16": False, "gradient_checkpointing": False, "use_cpu": device.type == "cpu"}
    return {"output_dir": str(folder)} | steps | quiet | plain | options


def even_tokens(completion_ids, **_):
    return [float(sum(token % 2 == 0 for token in row)) for row in completion_ids]


def trl_trainer(kind, model, other, folder, device, peft_config=None, **options):
    """`other` is the reference model or the teacher, for the kinds that take one."""
    trl = pytest.importorskip("trl")
    columns, parts = {"prompt": texts(0)}, {}
    if kind == "SFT":
        columns["completion"] = texts(1)
    elif kind == "DPO":
        columns, parts = columns | {"chosen": texts(1), "rejected": texts(2)[::-1]}, {"ref_model": other}
    elif kind == "KTO":
        columns, parts = columns | {"completion": texts(1), "label": [True, False] * 4}, {"ref_model": other}
    elif kind == "Distillation":
        options, parts = {"max_completion_length": 4} | options, {"teacher_model": other}
    else:
        options, parts = {"max_completion_length": 4, "num_generations": 2} | options, {"reward_funcs": even_tokens}
    config, rows = getattr(trl, f"{kind}Config")(**arguments(folder, device, **options)), dataset(**columns)
    parts |= {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer(), "peft_config": peft_config}
    return getattr(trl, f"{kind}Trainer")(model=model, args=config, **parts)


def logged(trainer):
    """Every figure of every step, but for the clock's."""
    timed = ("time", "second", "mfu")
    entries = enumerate(trainer.state.log_history)
    figures = {f"{index} {key}": value for index, entry in entries for key, value in entry.items()}
    return {key: value for key, value in figures.items() if not any(word in key for word in timed)}


def outcome(trainer, **options):
    """What a run logs, and the weights that it ends with."""
    trainer.train(**options)
    return logged(trainer), {name: each.detach().float() for name, each in trainer.model.named_parameters()}


def assert_same_outcome(found, expected, share=2e-4):
    assert "0 loss" in expected[0] and expected[0]["0 grad_norm"] > 0
    assert found[0] == pytest.approx(expected[0], rel=share, abs=share / 10, nan_ok=True)
    torch.testing.assert_close(found[1], expected[1], rtol=share, atol=share / 10)


@contextmanager
def head_calls():
    """Counts the calls of kernary's heads and of TRL's. The probes' are not counted, which have few classes."""
    counts = Counter()

    def counted(name, function, position):
        @wraps(function)
        def call(*args, **kwargs):
            counts.update([name] * (getattr(args[position], "ds_shape", args[position].shape)[0] > 100))
            return function(*args, **kwargs)

        return call

    pytest.importorskip("trl")
    from trl.kernels import chunked_divergence, chunked_logprob

    ours = {name: counted(name, getattr(functional, name), 1) for name in ("linear_log_probs", "linear_jsd")}
    scoring, divergence = chunked_logprob.ChunkedLogProbFunction, chunked_divergence.ChunkedDivergenceFunction
    with (
        mock.patch.multiple(functional, **ours),
        mock.patch.object(scoring, "forward", staticmethod(counted("trl", scoring.forward, 2))),
        mock.patch.object(divergence, "forward", staticmethod(counted("trl", divergence.forward, 2))),
    ):
        yield counts
