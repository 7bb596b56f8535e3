"""Rotary position embedding."""

from typing import Literal, overload

from torch import Tensor

from kernary import _dtypes
from kernary._ops import rotary
from kernary.functional._arguments import require_constant

Tables = Literal["repeated", "pairs", "lanes"]


@overload
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, tables: Tables = "repeated"
) -> tuple[Tensor, Tensor]: ...
@overload
def rope(
    q: Tensor, k: None, cos: Tensor, sin: Tensor, *, interleaved: bool = False, tables: Tables = "repeated"
) -> tuple[Tensor, None]: ...
def rope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, interleaved: bool = False, tables: Tables = "repeated"
) -> tuple[Tensor, Tensor | None]:
    """Rotates `q` and any `k`, which are `[batch, heads, seq, dim]`. Each result keeps its input's order in memory.

    `cos` and `sin` are `[batch or 1, seq, rotary_dim]` as transformers makes them, with an angle for each lane. Lanes
    `i` and `i + rotary_dim / 2` are a pair, or with `interleaved` lanes `2i` and `2i + 1`. Lanes from `rotary_dim` on
    pass through. Of `tables="repeated"`, only the first angle of each pair is read, and of `"lanes"` both are.
    `"pairs"` are half as wide, with one angle for each pair.

    >>> q, k = torch.tensor([[[[1.0, 2.0]]]]), torch.tensor([[[[3.0, 4.0]]]])
    >>> rope(q, k, cos=torch.zeros(1, 1, 2), sin=torch.ones(1, 1, 2))
    (tensor([[[[-2.,  1.]]]]), tensor([[[[-4.,  3.]]]]))
    """
    require_constant("rope", cos=cos, sin=sin)
    if tables not in ("repeated", "pairs", "lanes"):
        raise ValueError(f'rope: `tables` is {tables!r}, but must be "repeated", "pairs" or "lanes"')
    if q.dim() != 4 or (k is not None and k.dim() != 4):
        found = f"`q` has shape {list(q.shape)} and `k` {None if k is None else list(k.shape)}"
        raise ValueError(f"rope: {found}, but both must be [batch, heads, seq, dim]")
    if cos.dim() != 3 or (tables != "pairs" and cos.shape[2] % 2) or cos.shape != sin.shape:
        found = f"`cos` has shape {list(cos.shape)} and `sin` {list(sin.shape)}"
        raise ValueError(f"rope: {found}, but both must be [batch or 1, seq, rotary_dim] with an even rotary_dim")
    if k is not None:
        q, k = _dtypes.promoted(q, k)
    if tables == "repeated":
        pairs = cos.shape[2] // 2
        cos, sin = (cos[..., ::2], sin[..., ::2]) if interleaved else (cos.narrow(2, 0, pairs), sin.narrow(2, 0, pairs))
    return rotary.rope(
        q,
        k,
        _dtypes.beside(q, cos),
        _dtypes.beside(q, sin),
        interleaved=interleaved,
        backward=False,
        q_by_token=rotary.is_by_token(q),
        k_by_token=k is not None and rotary.is_by_token(k),
        lane_tables=tables == "lanes",
    )
