"""Whether this release of a library computes what kernary would in its place."""

from collections.abc import Sequence

from kernary._patch.guards import Function
from kernary._patch.probes import Probe, probing
from kernary._patch.reading import Unrecognized


def disagreement(stock: Function, fused: Function, shapes: Sequence[Sequence[int]]) -> str | None:
    """What is wrong, if anything, with the results and gradients for random tensors of these shapes."""
    try:
        with probing():
            is_same = Probe(stock, (), shapes, is_traced=False).agrees(fused, floor=1.0)
    except Unrecognized as error:
        return str(error)
    return None if is_same else "it computes something else on a probe"
