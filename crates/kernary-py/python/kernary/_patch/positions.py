"""Spares a step the wait in which transformers looks for packed sequences among positions that it has just counted."""

import ast
from typing import Any

from .guards import Function, origin
from .source import path_of

POSITIONS, COUNTED, MASK = "position_ids", "_kernary_counted", "_kernary_mask"
MASKS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
COUNTING = """
if position_ids is None:
    past_seen_tokens = past_key_values.get_seq_length() if past_key_values is not None else 0
    position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device) + past_seen_tokens
    position_ids = position_ids.unsqueeze(0)
"""


def mask_of(create: Function, counted: object, /, *args: Any, **kwargs: Any) -> Any:
    if counted is not None and kwargs.get(POSITIONS) is counted and origin(create) == "transformers.masking_utils":
        kwargs[POSITIONS] = None
    return create(*args, **kwargs)


def pass_counted_positions_by(tree: ast.FunctionDef) -> dict[str, object]:
    """Changes `tree` if it counts as most decoders do, and gives the names that it then needs."""
    nodes, usual = list(ast.walk(tree)), ast.dump(ast.parse(COUNTING).body[0])
    counting = next((each for each in tree.body if isinstance(each, ast.If) and ast.dump(each) == usual), None)
    # Some choose among them first.
    chosen = [each.targets[0] for each in nodes if isinstance(each, ast.Assign) and isinstance(each.value, ast.IfExp)]
    names = {*MASKS, *(each.id for each in chosen if isinstance(each, ast.Name))}
    calls = [each for each in nodes if isinstance(each, ast.Call) and getattr(each.func, "id", None) in names]
    if counting is None or not calls or any(map(writes_positions, nodes)):
        return {}
    tree.body.insert(0, ast.Assign([ast.Name(COUNTED, ast.Store())], ast.Constant(None)))
    counting.body.append(ast.Assign([ast.Name(COUNTED, ast.Store())], ast.Name(POSITIONS, ast.Load())))
    for call in calls:
        call.func, call.args = ast.Name(MASK, ast.Load()), [call.func, ast.Name(COUNTED, ast.Load()), *call.args]
    return {MASK: mask_of}


def writes_positions(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign(target) | ast.Subscript(target, ctx=ast.Store()):
            return path_of(target) == (POSITIONS,)
    return isinstance(node, ast.Attribute) and path_of(node.value) == (POSITIONS,) and node.attr.endswith("_")
