"""A model as its author wrote it: no engine's wrappers, true shapes, and which tensors are maps."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from torch import Tensor, nn

WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_ENGINES = {"DataParallel", "DistributedDataParallel", "DeepSpeedEngine"}  # these add `module`
_ORIGINALS = ("original", "original1")  # weight norm's original0 is its gain
CONV = nn.modules.conv._ConvNd
_TABLE = (
    r"\w*emb|\w*embed\w*|pos|position\w*|pe|wpe|wte|tables?|tokens?|cls|latents?|queries|probe"
    r"|registers?|prompts?|codebook|mem|memory|modulation|log|freqs?|null|mask"
)


@cache
def words(name: str) -> str:
    """`ToQKV2d` and `to_qkv_2d` both give `to qkv d`, so that rules can match whole words."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


@cache
def says(text: str, pattern: str) -> bool:
    """Whether `pattern` matches whole words of `text`."""
    return re.search(rf"\b(?:{pattern})\b", text) is not None


@dataclass(eq=False)
class Node:
    """A module, and the maps at or below it in the order they were registered."""

    module: nn.Module
    key: str
    parent: Node | None
    children: list[Node] = field(default_factory=list)
    maps: list[Param] = field(default_factory=list)

    @cached_property
    def lineage(self) -> tuple[Node, ...]:
        """This node, then its ancestors up to the root."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @cached_property
    def label(self) -> str:
        return words(self.key)

    @cached_property
    def kind(self) -> str:
        """The words of the class name, less what FSDP2 and parametrizations put in front."""
        return words(re.sub("^(FSDP|DDP|Replicate|Parametrized)+", "", type(self.module).__name__))

    @cached_property
    def is_attention(self) -> bool:
        word = r"(\w*attn|\w*attention|mha|mhsa)"
        named = says(self.label, f"^{word}|{word}$") or says(self.kind, word)
        first = self.maps[0] if self.maps else None
        opens_with_query = first and first.unit is self and says(first.label, "w?q(kv)?|query")
        return bool(named or opens_with_query) or any(
            re.fullmatch(r"(n|num)?_?(attention_)?heads?", key) and isinstance(value, int)
            for key, value in vars(self.module).items()
        )

    @cached_property
    def attends(self) -> bool:
        """Whether this is or contains an attention with projections of its own."""
        return len(self.maps) > 1 and (self.is_attention or any(n.attends for n in self.children))

    @cached_property
    def expert_counts(self) -> set[int]:
        """How many parallel MLPs its children hold, in a list or in stacked weights."""
        lists = [n for n in self.children if isinstance(n.module, nn.ModuleList | nn.ModuleDict)]
        own = [p for p in self.maps if p.stacked and self in p.node.lineage[:3]]
        return {p.shape[0] for p in own} | {
            len(n.children)
            for n in lists
            if says(n.label, "experts?")
            or (self.parent and n.maps and not n.attends and len(self.maps) == len(n.maps) + 1)
        }


@dataclass(eq=False)
class Param:
    """One use of a parameter: a tied weight has several.

    A map is a parameter that multiplies activations as a matrix, as a linear layer's or a
    convolution's weight does. Widths hold only once `matrices.orient` has run.
    """

    tensor: Tensor
    name: str
    shape: tuple[int, ...]
    node: Node
    key: str  # its name within `node`
    stacked: bool = False
    transposed: bool = False

    @cached_property
    def label(self) -> str:
        """What the author calls this map: `to_q` for `to_q.weight`, `w1` for a bare `w1`."""
        if not re.fullmatch("weight(_v|_orig)?|kernel", self.key):
            return words(self.key)
        labels: list[str] = []
        for node in self.node.lineage:  # past wrappers of this map alone, and numbered containers
            if len(node.maps) > 1 and labels:
                break
            if node.label not in ("", "base layer"):
                labels.insert(0, node.label)
        return " ".join(labels)

    @cached_property
    def is_adapter(self) -> bool:
        return says(words(self.name), "lora [ab]|lora (up|down)")

    @cached_property
    def non_map(self) -> str:
        """What this is instead of a map, or nothing if it is one."""
        key, module = words(self.key), self.node.module
        if says(key, "bias(es)?") or re.fullmatch(r"b(\d*|_\w+)", self.key):
            return "bias"
        if len(self.shape) < 2 or 0 in self.shape:
            return "vector"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return "embedding"
        if self.key != "weight" and max(self.shape) == math.prod(self.shape):
            return "vector"
        if isinstance(module, nn.Linear | CONV) and self.key == "weight":
            return ""
        if says(key, "gamma|beta|gains?|scales?|shift|alpha|norm") or (
            says(self.node.kind, r"\w*norm( d)?$") and not says(self.node.kind, "linear|conv")
        ):
            return "gain"
        if says(key, _TABLE) or (
            self.key == "weight" and says(self.node.kind, r"emb\w*( d)?$|codebook|quantizer")
        ):
            return "table"
        return "table" if self.shape[0] == 1 and self.key != "weight" else ""

    @cached_property
    def is_conv(self) -> bool:
        return len(self.shape) > 2 and not self.stacked

    @cached_property
    def widths(self) -> tuple[int, int]:
        """Channels in and out."""
        out, into = self.shape[self.stacked :][:2]
        groups = self.node.module.groups if isinstance(self.node.module, CONV) else 1
        return (out, into * groups) if self.transposed else (into * groups, out)

    @cached_property
    def fan_in(self) -> int:
        return self.widths[0]

    @cached_property
    def fan_out(self) -> int:
        return self.widths[1]

    @cached_property
    def unit(self) -> Node:
        """The smallest module that holds another map too, such as the attention around a QKV."""
        return next((n for n in self.node.lineage if len(n.maps) > 1), self.node.lineage[-1])


def _unwrap(module: nn.Module) -> nn.Module:
    is_engine = any(cls.__name__ in _ENGINES for cls in type(module).__mro__)
    for key in ("module",) if is_engine else WRAPPED:
        if (inner := module._modules.get(key)) is not None:
            return _unwrap(inner)
    return module


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """(name, key, tensor), where a parametrized tensor has the key of what it stands for."""
    for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        yield name, name, tensor
    if nn.utils.parametrize.is_parametrized(module):
        for name, tensor in module.get_submodule("parametrizations").named_parameters():
            key, _, rest = name.partition(".")
            yield f"parametrizations.{name}", key if rest in _ORIGINALS else rest, tensor


def read_model(
    model: nn.Module, shapes: Mapping[Tensor, tuple[int, ...]]
) -> tuple[Node, list[Param]]:
    """The root, and every use of every parameter in the order of registration."""
    params = []

    def visit(node: Node, prefix: str) -> Node:
        for name, own_key, tensor in _own_parameters(node.module):
            if tensor in shapes:
                param = Param(tensor, prefix + name, tuple(shapes[tensor]), node, own_key)
                params.append(param)
                if not param.non_map and not param.is_adapter:
                    for ancestor in node.lineage:
                        ancestor.maps.append(param)
        for name, child in node.module._modules.items():
            if child is None or name == "parametrizations":
                continue
            inner = _unwrap(child)
            if all(inner is not n.module for n in node.lineage):  # else it refers back up the tree
                node.children.append(visit(Node(inner, name, node), f"{prefix}{name}."))
        return node

    return visit(Node(_unwrap(model), "", None), ""), params
