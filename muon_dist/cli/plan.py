"""`muon-dist plan`: each rank's matrices, FLOPs, traffic and memory, with no cluster."""

from itertools import groupby

from muon_dist import catalog, report
from muon_dist.cli.arguments import load_config, new_parser
from muon_dist.dit.engine import make_optimizer
from muon_dist.dit.errors import InputError
from muon_dist.dit.model import meta_model
from muon_dist.forecast import Cut, Load, forecast


def main(argv: list[str]) -> int:
    parser = new_parser("plan")
    parser.add_argument("--ranks", type=int, default=8, help="how many GPUs")
    config, arguments = load_config(argv, parser)
    ranks = shards = arguments.ranks
    if ranks < 1:
        raise InputError(f"--ranks must be 1 or more, not {ranks}")
    cut: Cut = "rows"
    if config.engine == "fsdp2":
        shards = min(config.shard_size or ranks, ranks)
    elif config.engine == "deepspeed" and config.zero_stage > 0:
        cut = "flat" if config.zero_stage == 3 else "group"
    else:
        shards = 1
    if ranks % shards:
        raise InputError(f"shard_size ({shards}) must divide --ranks ({ranks})")

    model = meta_model(config)
    routes = catalog.routes_of(model)
    groups = [
        (group, catalog.entries_of(group, index, routes))
        for index, group in enumerate(make_optimizer(config.optimizer, model).param_groups)
    ]
    result = forecast(groups, ranks, shards, cut)
    rows: list[tuple[str, ...]]
    rows = [("ranks", "matrices", "GFLOP", "sent MB", "state MB", "scratch MB")]
    for row, run in groupby(enumerate(map(_row, result.loads)), key=lambda item: item[1]):
        first, *others = (rank for rank, _ in run)
        rows.append((f"{first}-{others[-1]}" if others else str(first), *row))
    print(report.digest([entry for _, entries in groups for entry in entries], ranks))
    print(f"{config.engine}: {shards} shard(s) × {ranks // shards} replica(s), a step on GPUs\n")
    print(report.table(rows))
    print(
        f"\n{result.buckets} bucket(s). The busiest rank's products, summed over them, are "
        f"{result.imbalance:.2f} times the mean."
    )
    if idle := sum(not load.matrices for load in result.loads):
        print(f"{idle} ranks own no matrix: more ranks no longer shorten the products.")
    return 0


def _row(load: Load) -> tuple[str, str, str, str, str]:
    shapes = ", ".join(f"{count} of {r}×{c}" for (r, c), count in sorted(load.matrices.items()))
    sent, state, scratch = (f"{size / 1e6:.1f}" for size in (load.sent, load.state, load.scratch))
    return shapes or "-", f"{load.flops / 1e9:.2f}", sent, state, scratch
