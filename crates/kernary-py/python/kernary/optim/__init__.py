"""Optimizers that step all of a group's tensors in a few launches, and never wait for the device.

The following holds for both `FusedAdamW` and `FusedLamb`. Neither takes sparse gradients, or tensor subclasses other
than `DTensor`.

Steps:
    - `.grad` is never changed, even by clipping. A `max_grad_norm` of 0 turns clipping off.
    - Each parameter counts its own steps. Between steps you may write to, move, cast or restride a parameter, resize it
      along with its moments, and edit or move its state. Any setting of a group but `amsgrad` may change.
    - An f16 parameter has an f32 master weight and f32 moments. By default so has a bf16 one in `FusedLamb`, while
      `FusedAdamW` steps it in place with bf16 moments, as torch does. `master_weights` chooses either way.
    - A parameter that is listed twice, or tied to another through `.data`, is stepped twice, as in torch. Such a tie
      is refused if the step goes through a copy, as it does with master weights or with gaps in the strides.
    - Under `GradScaler`, the kernel unscales the gradients and skips a bad step. If other code could see the gradients
      first (a wrapper, an overridden `step` or a step pre-hook), `GradScaler` does both itself, as for torch's default
      AdamW. It then waits for the device, and refuses f16 gradients.
    - Before capturing a CUDA graph, take one step with the same parameters. A replay sees a new `lr` only if that is a
      tensor on the device. Loading a state fills such a tensor in place.

State dicts:
    - A resumed run gives the same bits. `FusedAdamW` and `torch.optim.AdamW` load each other's states.
    - Parameters are matched by name if both sides have `param_names`, as after `named_parameters()`, and otherwise by
      order. A state that does not fit changes nothing.
    - A load restores the settings, but an optimizer keeps the master weights or stochastic rounding that it was made
      with. If `FusedLamb` has master weights only by default, a state's stochastic rounding replaces them.
    - Each group carries `kernary_version`, which is 2.

Several ranks:
    - Under DDP the parameters are plain tensors, and a step sends nothing.
    - FSDP2's `DTensor` parameters may be on any mesh, and beside plain ones. Make the optimizer after `fully_shard`.
      Trust ratios and the clipping norm are those of the whole tensors. For that a step all-reduces one number for the
      norm, and for LAMB two for each tensor, over the mesh's process groups.
    - All ranks must step the same parameters with the same settings. The first step checks this, and raises on every
      rank. Under `GradScaler`, an overflow on one rank skips the step on all.
    - Moments and master weights are `DTensor`s too, so `torch.distributed.checkpoint` can save them. `load_state_dict`
      also takes whole tensors.
    - Under `ZeroRedundancyOptimizer`, clipping is by the norm over all ranks' parameters.
    - FSDP1 and DeepSpeed's ZeRO hand over flat partitions, in which a tensor's norm is unknown, so LAMB and
      `max_grad_norm` refuse them. Use FSDP2, or `FusedAdamW` with the wrapper's own clipping.
"""

from kernary.optim._adamw import FusedAdamW
from kernary.optim._lamb import FusedLamb

__all__ = ["FusedAdamW", "FusedLamb"]
