"""Which logical matrices a weight holds: stacked, stored as (in, out), or fused."""

import re

from torch import nn

from muon_dist.routing.tree import CONV, Param, says, words

_GATE_UP = "gate up|up gate|gate and up"
_QKV = r"w?qkv\w*|query key value|c attn|w pack"
_KV = "w?kv|w?qk|(?<!query )key value"
# Shapes cannot show that Q, K and V alternate head by head. Megatron's descendants do that, under
# its names, and so do a few families that use the ordinary names.
_INTERLEAVED_NAMES = "query key value|linear qkv"
_INTERLEAVED_KINDS = "code gen|big code|levit|tiny vit|efficient vit|intern lm|gpt oss"


def orient(params: list[Param]) -> None:
    """Fill in `stacked` and `transposed`, which every width depends on."""
    for p in params:
        module = p.node.module
        if isinstance(module, CONV):
            p.transposed = bool(module.transposed) and p.key.startswith("weight")
        elif len(p.shape) == 3 and not isinstance(module, nn.Bilinear):
            context = f"{words(p.name)} {p.node.kind}"
            # Neither a kernel (out, in, taps) nor an attention's (width, heads, size) is a stack.
            is_single = (
                says(context, "conv") or min(p.shape[1:]) < 8 or p.shape[0] > max(p.shape[1:])
            )
            p.stacked = not p.non_map and (says(context, "experts?|moe|mo e") or not is_single)
        elif len(p.shape) == 2 and not p.non_map:
            declared = (getattr(module, "in_features", 0), getattr(module, "out_features", 0))
            p.transposed = type(module).__name__.endswith("Conv1D") or (
                p.shape == declared != declared[::-1]
            )
    for p in params:
        if p.stacked:
            p.transposed = _stack_is_transposed(p)


def _stack_is_transposed(p: Param) -> bool:
    """Experts map the model's width up and back, so its place in the first stack tells."""
    if isinstance(declared := getattr(p.node.module, "is_transposed", None), bool):
        return declared
    stacks = [q for q in p.unit.maps if q.stacked] or [p]
    up = next((q for q in stacks if not says(q.label, "down|out")), stacks[0])
    count, sides = up.shape[0], up.shape[1:]  # if (in, out), the width comes first
    if sides[0] == sides[1]:
        sides = next((q.shape[:0:-1] for q in stacks if q.shape[1] != q.shape[2]), (0, 0))
    for node in p.node.lineage:
        nearby = [q for q in node.maps if len(q.shape) == 2 and q.fan_in in sides]
        if nearby:  # a router surely reads the model's width, and other layers most likely
            return next((q for q in nearby if q.fan_out == count), nearby[0]).fan_in == sides[0]
    return p.key != "weight"  # torch's layers are (out, in); a bare stack goes into `x @ w`


def split_of(p: Param) -> tuple[int, str]:
    """The number of equal blocks along the outputs, and a note if the weight is fused."""
    module, out = p.node.module, p.fan_out
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        gates = 1 if says(p.label, "hr") else out // module.hidden_size
        return gates, "fused gates" if gates > 1 else ""
    if p.is_adapter or (p.is_conv and p.transposed):
        return 1, ""
    count, what = _fused(p)
    if not what:
        return 1, ""
    kinds = " ".join(n.kind for n in p.unit.lineage[:2])
    is_interleaved = says(p.label, _INTERLEAVED_NAMES) or says(kinds, _INTERLEAVED_KINDS)
    if is_interleaved or not getattr(module, "is_concatenated", True):
        return 1, f"fused {what}, left whole: may be interleaved"
    if count == 1 or out % count:
        return 1, f"fused {what}, left whole: sizes uncertain"
    return count, f"fused {what}"


def _fused(p: Param) -> tuple[int, str]:
    """A fused weight's outputs are a multiple of what the map after it takes in."""
    maps = p.unit.maps
    at = maps.index(p)
    others = (maps[at + 1 :] + maps[:at])[:32]  # a flat model's unit is all of it
    # The map that returns to the width this one started from: attention's output, an MLP's down.
    back = next((q for q in others if q.fan_out == p.fan_in and q.stacked == p.stacked), None)
    inner = back.fan_in if back else p.fan_in
    has_query = any(says(q.label, "w?q|query") for q in others)
    if says(p.label, _KV) or (says(p.label, "c attn") and has_query):
        is_plain = re.fullmatch(rf"(\w+ )?({_KV}|c attn)( proj\w*| linear| conv)?", p.label)
        return 2 if is_plain else 1, "KV"  # latent attention's kv_a and kv_b are not K over V
    if says(p.label, _QKV):
        is_thirds = p.fan_out == 3 * inner and not says(p.label, r"qkv\w+|mlp")
        return 3 if is_thirds else 1, "QKV"
    if says(p.label, _GATE_UP):
        return 2, "gate-up"
    # The name says nothing, so the widths must: no neighbour takes these outputs whole.
    near = maps[at + 1 : at + 3]
    if back is None or back not in near or back.unit is not p.unit:
        return 1, ""
    if any(q.fan_in == p.fan_out != p.fan_in for q in near) or says(p.label, "w?[qkv]"):
        return 1, ""
    if p.fan_out == 3 * inner and p.unit.is_attention and not has_query:
        return 3, "QKV"
    # Beside a third map, equal widths may just mean two branches from one input.
    is_chain = len(maps) == 2 or p.fan_in not in (inner, p.fan_out) or back.shape[1] == 1
    return (2, "gate-up") if p.fan_out == 2 * inner and is_chain else (1, "")
