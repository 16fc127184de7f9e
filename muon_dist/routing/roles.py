"""Which maps are hidden, and so Muon's: judged by place and widths, then by name.

A map inside a block is hidden unless it serves a side input or a router. Outside the blocks it
must also be at neither end of the network. The order of registration stands in for the order of
execution, which nothing short of a forward pass reveals.
"""

import re

from torch import nn

from muon_dist.routing.tree import Node, Param, says

INPUT, OUTPUT = "input projection", "output head"
_MODULATION = r"ada|adaln\w*|adanorm|modulations?|mod|film|fi lm|scale shift"
_EMBEDDER = r"\w?emb|(?!un)\w*embed\w*|timesteps?"
_GENERIC = r"to|in|mlp|proj\w*|linear|dense|fc|layers?|net|encoder"
_CONDITION = (
    rf"^(({_GENERIC}) )*(t|time|cond|condition\w*|sigma|noise|guidance|label|class|caption|style)"
    rf"( ({_GENERIC}))*$"
)
_INPUT = r"in|inp|input|stem|patch\w*"
_OUTPUT = r"out|output|final|heads?|classifier|cls|logits?|scores?|pooler|unembed\w*|readout"


class Roles:
    """The blocks of one model, and from them the role of each of its maps."""

    def __init__(self, root: Node, params: list[Param]) -> None:
        self.maps = root.maps
        self.index = {p: i for i, p in enumerate(self.maps)}
        self.repeated: set[Node] = set()  # the blocks of a stack
        self.blocks: set[Node] = set()  # those, and lone modules that are built like one
        self.holders: set[Node] = set()  # modules with a stack somewhere inside
        self._find_blocks(root)
        self.tables = {p.shape[-1] for p in params if p.non_map == "embedding"}
        ahead = params[: params.index(self.maps[0])] if self.maps else []
        self.tables_ahead = {p.shape[-1] for p in ahead if p.non_map == "embedding"}

    def of(self, p: Param) -> str:
        """Why the map `p` is AdamW's, or nothing if it is hidden."""
        if p.is_adapter:  # follows the layer that it adapts
            host = next((n.maps for n in p.node.lineage if n.maps), [])
            return self.of(host[0]) if len(host) == 1 else ""
        if isinstance(p.node.module, nn.RNNBase | nn.RNNCellBase):
            return ""
        block = self._outermost_block(p)
        role = _router(p, self._scope(p)) or self._side_input(p) or self._end(p, block)
        if not role and block is None:
            role = self._outside_blocks(p)
        is_thin = p.shape[p.stacked] == 1 or max(p.shape[p.stacked + 1 :]) == 1
        return role or ("single row or column" if is_thin else "")

    def _find_blocks(self, node: Node) -> None:
        if len(node.maps) < 2:
            return
        children = [child for child in node.children if len(child.maps) > 1]
        families = [(child.label, child.kind) for child in children]  # block1, block2, ...
        for child, family in zip(children, families, strict=True):
            self._find_blocks(child)
            has_twin = families.count(family) > 1 and not says(child.label, "attn|attention")
            is_side = says(child.label or node.label, f"{_EMBEDDER}|{_MODULATION}|norms?")
            in_stack = has_twin or isinstance(node.module, nn.ModuleList)
            if in_stack and (child.attends or not is_side):
                self.repeated.add(child)
                self.blocks.add(child)
                self.holders.update(node.lineage)
        if self._is_lone_block(node):
            self.blocks.add(node)

    def _is_lone_block(self, node: Node) -> bool:
        """A residual block gives back the width it takes, and that width is no bottleneck."""
        width = node.maps[0].fan_in
        keeps_width = width == node.maps[-1].fan_out and node not in self.holders
        if len(node.maps) == len(self.maps):  # the whole model is one only if it opens by attending
            return (says(node.kind, "attention$") and len(node.maps) <= 4) or (
                keeps_width
                and node.maps[0].unit.is_attention
                and any(p.fan_in == width for p in node.maps[1:])
                and not any(says(p.label, "head|classifier|^(in|inp|input)$") for p in node.maps)
            )
        if says(node.kind, "block$") or (node.is_attention and node not in self.holders):
            return True
        is_end = says(f"{node.label} {node.kind}", rf"{_INPUT}|{_OUTPUT}|proj\w*")
        return keeps_width and not is_end and all(p.fan_in <= 8 * width for p in node.maps)

    def _outermost_block(self, p: Param) -> Node | None:
        return next((n for n in reversed(p.node.lineage) if n in self.blocks), None)

    def _scope(self, p: Param) -> list[Node]:
        """The modules around `p` whose names speak of it: not a block's, nor a whole backbone's."""
        scope = []
        for node in p.node.lineage:
            if node in self.repeated or node in self.holders or len(node.maps) == len(self.maps):
                break
            scope.append(node)
        return scope

    def _side_input(self, p: Param) -> str:
        """Embedders and modulation, which may sit inside blocks too."""
        scope = self._scope(p)
        labels = [p.label, *(n.label for n in scope)]
        if p.is_conv:  # a stage's `patch_embed` only downsamples
            named = any(says(label, _EMBEDDER) for label in labels)
            return "embedder" if named and self.repeated.isdisjoint(p.node.lineage) else ""
        if any(says(label, f"{_EMBEDDER}|{_CONDITION}") for label in labels) or any(
            says(n.kind, f"({_EMBEDDER})$") for n in scope
        ):
            return "embedder"
        # What attends or convolves mixes tokens, whatever it is called: AdaLNAttention, say.
        scope = [n for n in scope if not n.attends and not any(q.is_conv for q in n.maps)]
        kinds = [n.kind for n in scope if not says(n.kind, "block|mlp|feed forward")]
        named = any(says(s, _MODULATION) for s in [p.label, *kinds, *(n.label for n in scope)])
        # A map inside a norm makes it adaptive, unless the norm merely wraps a block.
        in_norm = self.blocks.isdisjoint(scope) and any(
            says(n.label, "norm|layernorm") for n in scope if n is not p.node
        )
        return "modulation" if named or in_norm or self._is_shaped_like_modulation(p) else ""

    def _is_shaped_like_modulation(self, p: Param) -> bool:
        """Shifts, scales and gates are several times a block's width, and feed no other map."""
        if p.unit not in self.blocks or p.stacked or says(p.label, r"\w*kv\w*"):
            return False
        times = {p.fan_out / q.fan_in for q in p.unit.maps if q is not p}
        pair = p.node.parent.children if p.node.parent else []
        if len(pair) == 2 and isinstance(pair[0].module, nn.SiLU):  # DiT's Sequential(SiLU, Linear)
            return bool(times & {2, 3, 4, 6, 9})
        beside_attention = any(n.attends for n in p.unit.children)
        return beside_attention and bool(times & {6, 9}) and not times & {1, 2}

    def _end(self, p: Param, block: Node | None) -> str:
        """The first and last maps are the model's ends, unless their block keeps the width."""
        if p not in (self.maps[0], self.maps[-1]) or (block and p.unit.is_attention):
            return ""
        inside = [q for q in block.maps if q is not p] if block else []
        if p is self.maps[0]:
            is_embedded = self.tables_ahead and (block or p.fan_in in self.tables_ahead)
            if not is_embedded and all(q.fan_out != p.fan_in for q in inside):
                return INPUT
        is_open = all(q.fan_in != p.fan_out for q in inside)
        return OUTPUT if p is self.maps[-1] and is_open else ""

    def _outside_blocks(self, p: Param) -> str:
        at, siblings, container = self.index[p], p.unit.maps, p.unit.module
        is_interior = p is not siblings[0] and p is not siblings[-1]
        if is_interior and isinstance(container, nn.Sequential):
            return ""
        is_chained = isinstance(container, nn.Sequential | nn.ModuleList)
        named_in = says(p.label, _INPUT) and (p is siblings[0] or p.unit in self.holders)
        if named_in or not (at == 0 or self._meets(p, self.maps[at - 1], side=0)):
            return INPUT
        if p.is_conv:  # a `conv_head` still has the classifier after it
            named_out = says(p.label, "out|output|final|logits?")
        elif self.holders:
            named_out = any(says(s, _OUTPUT) for s in [p.label, *(n.label for n in self._scope(p))])
        else:  # without blocks, the early layers of a `classifier` may be all that is hidden
            named_out = says(p.label, _OUTPUT) and not is_chained
        if named_out or not self._meets(p, self.maps[at + 1], side=1):
            return OUTPUT
        if p.is_conv or not self.holders or isinstance(container, nn.ModuleList):
            return ""
        if p.unit not in self.holders:
            return "" if is_interior else "projection outside the blocks"
        if says(p.label, "^(fc|linear|dense|hidden)$"):  # one of a numbered chain
            return ""
        in_blocks = [self.index[q] for q in siblings if self._outermost_block(q)]
        return INPUT if at < in_blocks[0] else OUTPUT if at > in_blocks[-1] else ""

    def _meets(self, p: Param, neighbour: Param, side: int) -> bool:
        """Whether another layer gives `p`'s inputs (side 0) or takes its outputs (side 1)."""
        width, across = p.widths[side], neighbour.widths[1 - side]
        if width == across:
            return True
        if p.is_conv and width <= 4:  # an image's channels, which divide most widths by chance
            return False
        flat, channels = (across, width) if p.is_conv else (width, across)
        if p.is_conv != neighbour.is_conv and flat % channels == 0:  # a flattened feature map
            return True
        offered = {q.widths[1 - side] for q in self.maps if q is not p}
        if side == 0:
            offered |= self.tables
        # Inputs may be concatenated, and outputs fused.
        return any(width == times * other for other in offered for times in (1, 2, 3))


def _router(p: Param, scope: list[Node]) -> str:
    """A router stands beside the experts, and has an output for each or is called their gate."""
    if p.stacked or p.is_conv:
        return ""
    if any(says(s, "router") for s in [p.label, *(n.label for n in scope)]):
        return "router"
    is_gate = re.compile(r"(w )?(gate|gating|wg)( network| net| layer| linear)?").fullmatch
    gates = [n.parent for n in scope if n.parent and is_gate(n.label)]
    for holder in [*gates, p.unit] if is_gate(p.label) else gates:
        if holder.expert_counts or any(says(n.label, "experts?") for n in holder.children):
            return "router"
    return "router" if p.fan_out < p.fan_in and p.fan_out in p.unit.expert_counts else ""
