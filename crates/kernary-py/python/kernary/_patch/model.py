"""The walk over a model that puts each fusion in its place."""

from collections.abc import Iterator

import transformers
from torch import nn

from .architectures import Architecture, architecture_of
from .attention import FusedAttention
from .block import FusedBlock
from .forward import FusedForward, uninstall
from .loss import FusedLoss
from .mlp import FusedMlp
from .norm import FusedNorm
from .report import Fusion, PatchReport
from .tables import MarkedTables

# A block builds on its norm, so norms come first.
KINDS: tuple[type[FusedForward], ...] = (FusedNorm, FusedBlock, FusedMlp, FusedAttention, FusedLoss)


def patch_model(model: nn.Module) -> PatchReport:
    if not transformers.__version__.startswith("5."):
        raise ImportError(f"patch: transformers {transformers.__version__} is installed, but version 5 is needed")
    inner = next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"patch: `model` is a {type(model).__name__}, but needs to be or hold a transformers model")
    architecture = architecture_of(type(inner))

    # Everything that can fail comes before the first change.
    places = [
        (name, kind(module, architecture))
        for kind in KINDS
        for name, module in model.named_modules()
        if isinstance(module, kind.target(architecture))
    ]
    decoders = [each for each in model.modules() if isinstance(each, MarkedTables.target(architecture))]
    markers = [MarkedTables(each, architecture) for each in decoders]
    reasons = [marker.outcomes()[marker.op] for marker in markers] or ["the decoder is not transformers' own"]
    odd_tables = next(filter(None, reasons), None)

    fusions: list[Fusion] = []
    for name, fused in places:
        outcomes = fused.outcomes()
        if odd_tables and isinstance(fused, FusedAttention):
            outcomes = {fused.op: outcomes[fused.op] or odd_tables}
        if None in outcomes.values():
            fused.install()
        else:
            uninstall(fused.module)
        fusions += (Fusion(op=op, module=name, reason=reason) for op, reason in outcomes.items())
    for marker in markers:
        if any(fusion.op == MarkedTables.op and fusion.reason is None for fusion in fusions):
            marker.install()
        else:
            uninstall(marker.module)
    fusions += strangers(model, architecture)
    return PatchReport(
        architecture=architecture.name,
        replaced=tuple(fusion for fusion in fusions if fusion.reason is None),
        left=tuple(fusion for fusion in fusions if fusion.reason is not None),
    )


def strangers(model: nn.Module, architecture: Architecture) -> Iterator[Fusion]:
    """Modules of other classes in the places of transformers' own, such as an adapter's or another library's."""
    row = architecture
    around = (row.before_attention, row.after_attention, row.before_mlp, row.after_mlp)
    norms = ("norm", "q_norm", "k_norm", *(name for name in around if name and name.endswith("norm")))
    kinds: dict[str, type[FusedForward]] = {"mlp": FusedMlp, "self_attn": FusedAttention}
    kinds |= dict.fromkeys(norms, FusedNorm)
    for name, module in model.named_modules():
        parent, _, last = name.rpartition(".")
        kind = FusedBlock if parent.rpartition(".")[2] == "layers" else kinds.get(last)
        if kind is not None and not any(isinstance(each, kind.target(row)) for each in module.modules()):
            yield Fusion(op=kind.op, module=name, reason=f"it is a {type(module).__module__}.{type(module).__name__}")
