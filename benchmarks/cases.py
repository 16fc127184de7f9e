"""What is measured: the cases, and the suites that they make up."""

from dataclasses import dataclass, replace

import torch

from benchmarks.shapes import MODELS, Shape, blocks_of


@dataclass(frozen=True)
class Case:
    title: str
    layout: str = "fsdp2"
    ranks: int = 2
    model: str = "trellis2"
    width: int | None = None  # None is the model's own, as for blocks
    blocks: int | None = None
    rounds: int = 5  # turns on the clock for each contender; with none, figures are only counted
    half: bool = False  # each contender's own half precision, as always on a GPU
    only: tuple[str, ...] = ()  # these contenders, in place of all
    link: str | None = None  # the rate of the link between two ranks, as tc spells it
    seconds: float = 240  # the time limit; contenders that must wait for memory share it
    split: bool = False
    device: str = "cpu"

    @property
    def name(self) -> str:
        return f"{self.title}/{self.layout}-{self.ranks}"

    @property
    def shapes(self) -> list[list[Shape]]:
        return blocks_of(self.model, self.width, self.blocks, self.split)

    @property
    def elements(self) -> int:
        return sum(rows * cols for block in self.shapes for rows, cols in block)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.half else torch.float32

    @property
    def zero(self) -> bool:
        return self.layout.startswith("zero")

    @property
    def ideal_bytes(self) -> float | None:
        """A rank's mean traffic if owners fetch what they lack and send each holder its shard.

        That is one trip each way when all ranks are shards, and one all-gather when all are
        replicas. ZeRO-2 has no such figure: most of its matrices lie whole on one rank.
        """
        if self.ranks == 1 or self.layout == "zero2":
            return None
        shards = {"ddp": 1, "hsdp": self.ranks // 2}.get(self.layout, self.ranks)
        trips = (shards - 1 + self.ranks - 1) / shards
        return trips * self.elements * self.dtype.itemsize / self.ranks


def suites(device: str) -> dict[str, list[Case]]:
    def scaled(width: int) -> int | None:
        return width if device == "cpu" else None

    arithmetic = Case("arithmetic", width=scaled(768), blocks=scaled(2))
    host = Case("host", width=12, rounds=40)  # gloo's latency varies from second to second
    both = ("muon_dist", "dion-gns")
    scratch = [
        Case("scratch-30", width=scaled(168), rounds=0, only=(*both, "dion", "torchtitan")),
        Case("scratch-300", width=scaled(168), rounds=0, only=("muon_dist",), blocks=300),
    ]
    if device != "cpu":  # 300 blocks at full size fit on no pair of GPUs
        scratch = [replace(case, width=768) for case in scratch]
    traffic = [
        Case("traffic", layout, ranks, width=48, blocks=blocks, rounds=0, half=True, only=only)
        for layout, blocks, only in (
            ("ddp", 30, both),
            ("fsdp2", 30, both),
            ("zero3", 10, ("muon_dist", "deepspeed")),  # the engine is slow with many weights
        )
        for ranks in (2, 4, 8)
    ]
    layouts = [("single", 1), ("ddp", 2), ("hsdp", 4), ("fsdp1", 2), ("zero2", 2), ("zero3", 2)]
    unseen = {"gqa": 128, "convnet": 128, "distinct": 256}
    named = {
        "headline": [
            arithmetic,
            host,
            replace(host, layout="ddp"),
            *(replace(case, only=("muon_dist",)) for case in traffic),
            *scratch,
        ],
        "layouts": [
            Case("layouts", layout, ranks, width=scaled(384), blocks=scaled(4), rounds=3)
            for layout, ranks in layouts
        ],
        "models": [
            Case(name, model=name, width=scaled(96), rounds=3)
            for name in MODELS
            if name not in unseen
        ],
        "unseen": [Case(name, model=name, width=scaled(w), rounds=3) for name, w in unseen.items()],
        "traffic": traffic,
        "scratch": scratch,
    }
    # Where two suites share a case, the later has more contenders.
    named["full"] = list({case.name: case for cases in named.values() for case in cases}.values())
    named["link"] = [
        Case("link", layout, width=384, blocks=4, rounds=3, link="1gbit")
        for layout in ("fsdp2", "ddp")
    ]
    named["gpu"] = [Case("gpu", "single", 1, seconds=270)]
    return {
        name: [replace(case, device=device, half=case.half or device != "cpu") for case in cases]
        for name, cases in named.items()
    }
