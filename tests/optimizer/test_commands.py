"""`muon-dist check` and `muon-dist plan`."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from muon_dist import catalog, plan
from muon_dist.cli import main
from muon_dist.forecast import forecast
from muon_dist.selftest.probe import Probe
from tests.optimizer.common import maker
from tests.optimizer.layouts import start
from tests.optimizer.zero import start_zero
from tests.ranks import run_ranks

LARGE = str(Path(__file__).parents[2] / "configs/trellis2-1.3b.yaml")


def run(*argv):
    with redirect_stdout(io.StringIO()) as output:
        return main(list(argv)), output.getvalue()


def test_check_passes_on_sound_ranks():
    (status, table), *others = run_ranks(4, run, "check")
    assert status == 0, table
    assert {status for status, _ in others} == {0}
    for name in ("DDP", "FSDP2", "FSDP1", "HSDP", "FSDP2 over TP", "ZeRO-3", "step time"):
        assert re.search(f"^{name} +pass", table, re.MULTILINE), table


def test_check_fails_when_one_rank_reads_the_wire_wrongly():
    def rank():
        if dist.get_rank() == 1:
            packed = plan._packed
            plan._packed = lambda box, offset: packed(box, max(offset - 1, 0))
        return run("check")

    (status, table), (other_status, _) = run_ranks(2, rank)
    assert status == other_status == 1
    assert re.search("^FSDP2 +FAIL", table, re.MULTILINE), table


def test_plan_lists_every_matrix_of_the_large_model():
    status, text = run("plan", LARGE, "--ranks", "8")
    assert status == 0
    rows = re.findall(r"^(\d+)(?:-(\d+))? +(.*)$", text.partition("scratch MB")[2], re.MULTILINE)
    counts = [
        (int(last or first) - int(first) + 1) * int(count)
        for first, last, row in rows
        for count in re.findall(r"(\d+) of \d+×", row)
    ]
    assert sum(counts) >= 300
    assert f"({sum(counts)} matrices" in text
    assert float(re.search(r"([\d.]+) times the mean", text)[1]) <= 1.1


@pytest.mark.parametrize(
    ("begin", "shards", "cut"),
    [
        (lambda **options: start("fsdp2", **options), 4, "rows"),
        (lambda **options: start("hsdp", **options), 2, "rows"),
        (lambda **options: start_zero(3, **options), 4, "flat"),
    ],
)
def test_the_forecast_traffic_is_what_real_ranks_send(begin, shards, cut):
    def rank():
        sent, real = [], dist.all_to_all_single

        def counted(received, outgoing, *splits, **options):
            sent.append(outgoing.nbytes * bool(splits))
            return real(received, outgoing, *splits, **options)

        dist.all_to_all_single = counted
        begin(ns_dtype=torch.float16, bucket_bytes=50_000).train(0)
        return sum(sent)

    probe = Probe()
    groups = maker(ns_dtype=torch.float16)(probe, probe).param_groups
    listed = [(group, catalog.entries_of(group, 0, None)) for group in groups]
    expected = forecast(listed, 4, shards, cut, bucket_bytes=50_000)
    assert run_ranks(4, rank) == [load.sent for load in expected.loads]
