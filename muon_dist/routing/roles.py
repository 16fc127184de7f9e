"""Which maps are hidden, and so Muon's: judged by place and widths, then by name."""

import re
from functools import cached_property

from torch import nn

from muon_dist.routing.matrices import EXPERTS
from muon_dist.routing.tree import Node, Param, says

INPUT, OUTPUT = "input projection", "output head"
_MODULATION = r"ada|adaln\w*|adanorm|modulations?|mod|film|fi lm|scale shift"
_EMBEDDER = r"\w?emb|\w*embed\w*|timesteps?"
_CONDITION = r"t|time|cond|condition\w*|sigma|noise|guidance|label|class|caption|style"
_GENERIC = r"to|in|mlp|proj\w*|linear|dense|fc|layers?|net|encoder"
_INPUT = "in|inp|input|stem|patch\\w*"
_OUTPUT = r"out|output|final|heads?|classifier|cls|logits?|scores?|pooler|unembed\w*|readout"


class Roles:
    """The blocks of one model, and from them the role of each of its maps."""

    def __init__(self, params: list[Param]) -> None:
        self.params = params
        self.root = params[0].node.lineage[-1]
        self.maps = self.root.maps
        self.index = {p: i for i, p in enumerate(self.maps)}
        self.repeated: set[Node] = set()  # blocks of a stack
        self.blocks: set[Node] = set()  # those, and modules that are built like one
        self.holders: set[Node] = set()  # modules with a stack somewhere inside
        self._find_blocks(self.root)

    def _find_blocks(self, node: Node) -> None:
        children = [child for child in node.children if child.maps]
        families = [(child.label, child.kind) for child in children]
        is_list = isinstance(node.module, nn.ModuleList)
        for child, family in zip(children, families, strict=True):
            self._find_blocks(child)
            if len(child.maps) > 1 and (is_list or families.count(family) > 1):
                self.repeated.add(child)
                self.blocks.add(child)
                self.holders.update(node.lineage)
            elif is_list:
                self.blocks.add(child)
        if len(node.maps) < 2:
            return
        keeps_width = node.maps[0].fan_in == node.maps[-1].fan_out
        if len(node.maps) == len(self.maps):  # the whole model: is it one transformer block?
            attends = node.maps[0].unit.is_attention and not any(
                says(p.label, "heads?|classifier") for p in node.maps
            )
            is_block = keeps_width and attends and node not in self.holders
        else:
            widest = max(p.fan_in for p in node.maps)
            is_block = says(node.kind, "block$") or (
                keeps_width
                and node not in self.holders
                and (node.is_attention or widest <= 8 * node.maps[0].fan_in)
                and not says(node.label, _OUTPUT)
            )
        if is_block:
            self.blocks.add(node)

    def of(self, p: Param) -> str:
        """Why the map `p` is AdamW's, or nothing if it is hidden."""
        if p.is_adapter:  # follows the layer that it adapts
            host = next((n for n in p.node.lineage if n.maps), None)
            return self.of(host.maps[0]) if host and len(host.maps) == 1 else ""
        if isinstance(p.node.module, nn.RNNBase | nn.RNNCellBase):
            return ""
        block = next((n for n in reversed(p.node.lineage) if n in self.blocks), None)
        role = self._side_input(p) or self._end(p, block)
        if not role and block is None:
            role = self._outside_blocks(p)
        return role or ("a single row or column" if _is_thin(p) else "")

    def _scope(self, p: Param) -> list[Node]:
        """The modules around `p` whose names speak of it: not a block's, nor a whole backbone's."""
        scope = []
        for node in p.node.lineage:
            if node in self.repeated or node in self.holders or len(node.maps) == len(self.maps):
                break
            scope.append(node)
        return scope

    def _side_input(self, p: Param) -> str:
        """Routers, modulation and embedders, which may sit inside blocks too."""
        scope = self._scope(p)
        labels = [p.label, *(n.label for n in scope)]
        # A class speaks for a map only if it is small: AdaLNAttention's projections are hidden.
        kinds = [n.kind for n in scope if not any(q.unit.is_attention for q in n.maps[1:])]
        kinds = [k for k in kinds if not says(k, "block|mlp|feed forward|attention|conv")]
        if not p.stacked and (any(says(s, "router") for s in labels) or self._picks_experts(p)):
            return "router"
        if any(says(s, _EMBEDDER) for s in labels) or any(says(s, _EMBEDDER) for s in kinds):
            return OUTPUT if says(p.label, "unembed\\w*|out") and len(scope) < 2 else "embedder"
        in_norm = any(says(n.label, "norm|layernorm") for n in scope[1:]) and not (
            p.is_conv or self.blocks.intersection(scope)  # a pre-norm wrapper, not an adaptive norm
        )
        if (
            any(says(s, _MODULATION) for s in labels + kinds)
            or in_norm
            or self._is_shaped_like_modulation(p)
        ):
            return "modulation"
        condition = rf"(({_GENERIC}) )*({_CONDITION})( ({_GENERIC}))*"
        if not p.is_conv and any(re.fullmatch(condition, s) for s in labels):
            return "embedder"
        return ""

    def _picks_experts(self, p: Param) -> bool:
        unit = p.unit
        lists = [n for n in unit.children if isinstance(n.module, nn.ModuleList | nn.ModuleDict)]
        counts = {
            len(n.children) for n in lists if says(n.label, EXPERTS) or _in(unit, self.blocks)
        }
        counts |= {q.shape[0] for q in unit.maps if q.stacked}
        if p.is_conv or any(p in n.maps for n in lists):
            return False
        has_experts = says(unit.kind, EXPERTS) or any(says(n.label, EXPERTS) for n in unit.children)
        is_gate = re.fullmatch(r"(w )?(gate|gating|wg)( network| layer| linear)?", p.label)
        narrows = p.fan_out < p.fan_in
        return (narrows and p.fan_out in counts) or bool(has_experts and is_gate)

    def _is_shaped_like_modulation(self, p: Param) -> bool:
        """Shifts, scales and gates are several times a block's width, and feed no other map."""
        if len(p.shape) > 2 or p.unit not in self.blocks or says(p.label, r"\w*qkv\w*|\w*kv|up"):
            return False
        fed = {q.fan_in for q in p.unit.maps if q is not p}
        times = {p.fan_out / width for width in fed}
        if times & {1, 2} and min(fed) * 2 != p.fan_out:
            return False
        parent = p.node.parent
        follows_silu = bool(
            parent
            and len(parent.maps) == 1
            and isinstance(parent.module, nn.Sequential)
            and isinstance(parent.children[0].module, nn.SiLU)
        )
        attends = any(q.unit.is_attention for q in p.unit.maps if q.unit is not p.unit)
        return bool(times & {2, 3, 4, 6, 9} and follows_silu) or (attends and 6 in times)

    def _end(self, p: Param, block: Node | None) -> str:
        """The first and last maps are the model's ends, unless a block keeps their width."""
        inside = [q for q in block.maps if q is not p] if block else []
        if p is self.maps[0] and p.fan_in not in self._embedded_widths | {
            q.fan_out for q in inside
        }:
            return INPUT
        if p is self.maps[-1] and p.fan_out not in {q.fan_in for q in inside}:
            return "" if block and p.fan_out in self._embedded_widths else OUTPUT
        return ""

    @cached_property
    def _embedded_widths(self) -> set[int]:
        """What the embeddings ahead of the first map give it, in place of an input projection."""
        ahead = self.params[: self.params.index(self.maps[0])]
        return {p.shape[-1] for p in ahead if p.non_map == "embedding"}

    def _outside_blocks(self, p: Param) -> str:
        labels = " | ".join([p.label, *(n.label for n in self._scope(p))])
        at, siblings = self.index[p], p.unit.maps
        is_interior = p is not siblings[0] and p is not siblings[-1]
        if is_interior and isinstance(p.unit.module, nn.Sequential):
            return ""
        named_in = says(p.label, _INPUT) and (p is siblings[0] or p.unit in self.holders)
        if named_in or not (at == 0 or self._meets(p, self.maps[at - 1], side=0)):
            return INPUT
        # In a plain network the layers of a `classifier` before the last are all that is hidden.
        has_blocks = bool(self.holders)
        named_out = says(labels if has_blocks and not p.is_conv else p.label, _OUTPUT)
        if named_out and (has_blocks or not isinstance(p.unit.module, nn.Sequential)):
            return OUTPUT
        if not self._meets(p, self.maps[at + 1], side=1):
            return OUTPUT
        if p.is_conv or not has_blocks:
            return ""
        if p.unit not in self.holders:
            return "" if is_interior else "projection outside the blocks"
        stacked_at = [self.index[q] for q in siblings if _in(q.node, self.blocks)]
        return INPUT if at < stacked_at[0] else OUTPUT if at > stacked_at[-1] else ""

    def _meets(self, p: Param, neighbour: Param, side: int) -> bool:
        """Whether another map gives `p`'s inputs (side 0) or takes its outputs (side 1)."""
        width, across = p.widths[side], neighbour.widths[1 - side]
        if p.is_conv != neighbour.is_conv and max(width, across) % min(width, across) == 0:
            flat, channels = (across, width) if p.is_conv else (width, across)
            if flat >= channels:
                return True
        offered = {q.widths[1 - side] for q in self.maps if q is not p}
        if side == 0:
            offered |= {q.shape[-1] for q in self.params if q.non_map == "embedding"}
        return any(width == times * other for other in offered for times in (1, 2, 3))


def _in(node: Node, blocks: set[Node]) -> bool:
    return not blocks.isdisjoint(node.lineage)


def _is_thin(p: Param) -> bool:
    return p.shape[p.stacked] == 1 or max(p.shape[p.stacked + 1 :]) == 1
