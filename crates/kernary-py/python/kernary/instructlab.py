"""For InstructLab's training library, which this module needs. See docs/trainers.md."""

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
