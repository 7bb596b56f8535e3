"""RoPE. Its backward pass is itself, turning the other way."""

from torch import Tensor

from kernary._ops.operator import Context, Gradients, Run, dense_like, operator


def is_by_token(heads: Tensor) -> bool:
    """Whether `[batch, heads, seq, dim]` lies in memory as `[batch, seq, heads, dim]`, as a projection leaves it."""
    # A branch, so that the compiler guards on symbolic strides and the answer is a constant.
    return True if heads.stride(1) < heads.stride(2) else False  # noqa: SIM210


def empty_heads(like: Tensor, by_token: bool) -> Tensor:
    if not by_token:
        return dense_like(like)
    _, heads, seq, dim = shape = like.shape
    return like.new_empty_strided(shape, (seq * heads * dim, dim, heads * dim, 1))


# The order of the results is an option, so that gradients come back in that of `q` and `k`, whatever attention made of
# them, and reach the projections with no copy.
@operator(
    "(Tensor q, Tensor? k, Tensor cos, Tensor sin, *, bool interleaved, bool backward, bool q_by_token, "
    "bool k_by_token, bool lane_tables=False) -> (Tensor, Tensor?)"
)
def rope(
    run: Run,
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    q_by_token: bool,
    k_by_token: bool,
    **options: bool,
) -> tuple[Tensor, Tensor | None]:
    q_out, k_out = empty_heads(q, q_by_token), None if k is None else empty_heads(k, k_by_token)
    run("rope", q=q, q_out=q_out, k=k, k_out=k_out, cos=cos, sin=sin, **options)
    return q_out, k_out


def _gradients(ctx: Context, dq: Tensor, dk: Tensor | None) -> Gradients:
    options = {**ctx.options, "backward": not ctx.options["backward"]}
    return *rope(dq, dk, *ctx.saved_tensors, **options), None, None


rope.differentiate(lambda ctx, tensors, _: ctx.save_for_backward(*tensors[2:]), _gradients)
