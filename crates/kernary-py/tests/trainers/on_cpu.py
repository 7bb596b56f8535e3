"""What it takes to run, on two CPU ranks, code that its libraries allow only on GPUs."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import ranks
import torch
from accelerate.state import AcceleratorState, DistributedType, GradientState, PartialState
from torch.distributed.fsdp._flat_param import FlatParamHandle


def logs_of_ranks(program, folder):
    path = os.pathsep.join(filter(None, [os.path.dirname(ranks.__file__), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "FOLDER": str(folder)}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    with mock.patch.dict(os.environ, variables, LOCAL_WORLD_SIZE=str(ranks.RANKS), NUMBA_DISABLE_JIT="1"):
        return ranks.logs_of_ranks(program, folder)


@contextmanager
def fresh_accelerate():
    """It keeps a run's settings in globals and in the environment. Here it also shards over CPU ranks."""
    initialize = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    with (
        mock.patch.dict(os.environ),
        mock.patch.object(PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_CPU)),
        mock.patch.object(PartialState, "set_device", lambda self: setattr(self, "device", torch.device("cpu"))),
        mock.patch.object(AcceleratorState, "__init__", with_fsdp),
        # To save a weight, FSDP1 moves it to the host and frees the original, which here is the same memory.
        mock.patch.object(FlatParamHandle, "to_cpu", lambda _: nullcontext()),
    ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
