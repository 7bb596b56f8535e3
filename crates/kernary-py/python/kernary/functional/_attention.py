"""Scaled dot-product attention."""

from math import inf

from torch import Tensor

from kernary import _dtypes
from kernary._ops import attention as ops

NO_WINDOW = 2**63 - 1


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT) @ v`, without the matrix of scores. Its gradients have the same bits on every run.

    `q` is `[batch, heads, queries, dim]` with `dim` up to 256, and `k` and `v` are `[batch, kv_heads, keys, dim]`.
    The result is like `q`, and lies in memory as `[batch, queries, heads, dim]`. `scale` is `dim ** -0.5` by default.

    The last query has the position of the last key, unlike in torch's `is_causal`. `causal` hides later keys, and
    `window` those that are so many positions away or more. `key_ranges` is `[batch, queries, 2]` of int32: the first
    key that each query may see and the one after its last, which states padding or packed sequences. A query that sees
    no key gets zeros. `softcap` squashes the scores by tanh, and `sinks` adds a score with no value to each head.

    >>> q, v = torch.zeros(1, 1, 3, 1), torch.tensor([1.0, 3.0, 8.0]).view(1, 1, 3, 1)
    >>> attention(q, q, v, causal=True).flatten().tolist()
    [1.0, 2.0, 4.0]
    """
    if q.dim() != 4:
        raise ValueError(f"attention: `q` has shape {list(q.shape)}, but must be [batch, heads, queries, dim]")
    if scale is not None and not 0 < scale < inf:
        raise ValueError(f"attention: `scale` is {scale}, but must be finite and above 0")
    if (dtype := _dtypes.of_autocast(q)) is not None:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    y, _ = ops.attention(
        q,
        k,
        v,
        key_ranges,
        _dtypes.beside(q, sinks),
        scale=inf if scale is None else scale,
        softcap=inf if softcap is None else softcap,
        causal=causal,
        window=NO_WINDOW if window is None else window,
    )
    return y
