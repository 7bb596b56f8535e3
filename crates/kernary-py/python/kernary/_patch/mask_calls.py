"""A model's calls that make masks. Each mask is marked as that of one pass.

It also spares a step the wait in which transformers looks for packed sequences among positions that it has counted.
"""

import ast
from typing import Any

from torch import Tensor

from .guards import Function, origin
from .masks import shared, with_versions
from .source import path_of

POSITIONS, COUNTED, MASK = "position_ids", "_kernary_counted", "_kernary_mask"
KINDS = ("causal", "sliding_window_causal", "chunked_causal", "bidirectional", "bidirectional_sliding_window")
MASKS = tuple(f"create_{kind}_mask" for kind in KINDS)
# With no other argument, each query sees one run of keys.
GAPLESS = {"config", "inputs_embeds", "past_key_values", POSITIONS}
COUNTING = """
if position_ids is None:
    past_seen_tokens = past_key_values.get_seq_length() if past_key_values is not None else 0
    position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device) + past_seen_tokens
    position_ids = position_ids.unsqueeze(0)
"""


def mask_of(create: Function, counted: object, /, *args: Any, **kwargs: Any) -> Any:
    if origin(create) != "transformers.masking_utils":
        return create(*args, **kwargs)
    if counted is not None and kwargs.get(POSITIONS) is counted:
        kwargs[POSITIONS] = None
    mask = with_versions(create, *args, **kwargs)
    if type(mask) is not Tensor or any(mask is each for each in (*args, *kwargs.values())):
        return mask
    is_plain = not args and all(name in GAPLESS or each is None for name, each in kwargs.items())
    return shared(mask, is_gapless=is_plain and create.__name__ in MASKS)


def pass_masks_by(tree: ast.FunctionDef) -> dict[str, object]:
    """Changes `tree` if it makes masks, and gives the names that it then needs."""
    nodes, usual = list(ast.walk(tree)), ast.dump(ast.parse(COUNTING).body[0])
    # Some choose among them first.
    chosen = [each.targets[0] for each in nodes if isinstance(each, ast.Assign) and isinstance(each.value, ast.IfExp)]
    names = {*MASKS, *(each.id for each in chosen if isinstance(each, ast.Name))}
    calls = [each for each in nodes if isinstance(each, ast.Call) and getattr(each.func, "id", None) in names]
    if not calls:
        return {}
    tree.body.insert(0, ast.Assign([ast.Name(COUNTED, ast.Store())], ast.Constant(None)))
    counting = next((each for each in tree.body if isinstance(each, ast.If) and ast.dump(each) == usual), None)
    if counting is not None and not any(map(writes_positions, nodes)):
        counting.body.append(ast.Assign([ast.Name(COUNTED, ast.Store())], ast.Name(POSITIONS, ast.Load())))
    for call in calls:
        call.func, call.args = ast.Name(MASK, ast.Load()), [call.func, ast.Name(COUNTED, ast.Load()), *call.args]
    return {MASK: mask_of}


def writes_positions(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign(target) | ast.Subscript(target, ctx=ast.Store()):
            return path_of(target) == (POSITIONS,)
    return isinstance(node, ast.Attribute) and path_of(node.value) == (POSITIONS,) and node.attr.endswith("_")
