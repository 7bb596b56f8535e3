"""For InstructLab's training library, which this module needs.

The library sums a cross-entropy of the logits. That sum comes from the fused loss instead, once a small trial has shown
that both agree. Validation still computes all logits, and so does a model with `output_router_logits`.

Under FSDP, `FusedAdamW` takes over the library's AdamW, with its schedule and any resumed state. Under DeepSpeed, its
`FusedAdam` stays.
"""

from instructlab.training import TrainerCallback

__all__ = ["PatchCallback"]


# The library sends each worker the source of this class alone, so it imports what it needs itself.
class PatchCallback(TrainerCallback):  # type: ignore[misc]
    """Among the `callbacks` of `TrainingArgs`, it has each worker of `run_training` call `kernary.patch_trainer`."""

    def __init__(self) -> None:
        import torch.distributed

        from kernary._trainers.instructlab_loop import patch_next_run

        # The process that launches the workers has no group, and trains nothing.
        if torch.distributed.is_initialized():
            patch_next_run()
