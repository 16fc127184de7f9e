"""Measure the optimizer's step against every peer that can be imported."""

import argparse
import json
import os
import platform
import signal
import sys
import time
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from benchmarks import balance, link, race, report
from benchmarks.cases import Case, suites
from benchmarks.contenders import CONTENDERS, OURS


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, list(suites("cpu"))
    add("suite", nargs="?", default="full", choices=names, help="full is all but link and gpu")
    add("--cases", nargs="+", default=["*"], metavar="GLOB", help="such as 'host/*' or '*/ddp-2'")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--only", nargs="+", choices=list(CONTENDERS), metavar="NAME", help=", ".join(CONTENDERS))
    add("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    add("--width", type=positive, help="in place of each case's own, as for the next three")
    add("--blocks", type=positive)
    add("--rounds", type=positive, help="turns on the clock for each contender, in the timed cases")
    add("--seconds", type=positive, help="a contender's time limit")
    add("--split", action="store_true", help="split fused weights, for every contender")
    add("--out", type=Path, help="default: runs/benchmarks/SUITE")
    options = parser.parse_args()
    gpu = torch.cuda.is_available()
    if not gpu and options.device == "cuda":
        parser.error("there is no GPU")
    if not gpu and options.suite == "gpu" and not options.device:
        parser.exit(0, "There is no GPU here, so the gpu suite has measured nothing.\n")
    options.device = options.device or ("cuda" if gpu else "cpu")
    options.out = options.out or Path("runs/benchmarks", options.suite)
    cases = suites(options.device)[options.suite]
    for glob in options.cases:
        if not any(fnmatchcase(case.name, glob) for case in cases):
            parser.error(f"no case of {options.suite} matches {glob!r}; --list names them")
    keys = "only", "width", "blocks", "seconds", "split"
    given = {key: value for key in keys if (value := getattr(options, key))}
    chosen = (c for c in cases if any(fnmatchcase(c.name, glob) for glob in options.cases))
    return options, [
        replace(case, rounds=case.rounds and (options.rounds or case.rounds), **given)
        for case in chosen
    ]


def hardware(device: str) -> str:
    chip = (
        f"{os.cpu_count()} {platform.machine()} cores ({torch.backends.cpu.get_cpu_capability()})"
    )
    if device == "cuda":
        chip = f"{torch.cuda.device_count()}× {torch.cuda.get_device_name()}"
    return f"{chip}, torch {torch.__version__}"


def measure(case: Case, log: Path) -> report.Result:
    start, rows, remarks = time.monotonic(), {}, []
    if case.device == "cuda" and case.link:
        remarks.append("Not run: NCCL would go around the link, so pass --device cpu")
    elif case.device == "cuda" and case.ranks > torch.cuda.device_count():
        remarks.append(f"Not run: it needs {case.ranks} GPUs")
    else:
        try:
            rows = race.run(case, log)
        except link.Unavailable as error:
            remarks.append(f"Not run: {error}")
        if case.device == "cpu" and case.rounds and case.ranks > (os.cpu_count() or 1):
            remarks.append("There are more ranks than cores, so the ranks wait for each other")
    return {
        **asdict(case),
        "name": case.name,
        "matrices": sum(map(len, case.shapes)),
        "ideal_bytes": case.ideal_bytes,
        "rows": rows,
        "lead": report.lead(rows),
        "remarks": remarks,
        "took": time.monotonic() - start,
    }


def main() -> int:
    options, cases = parse()
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that ranks and links are removed
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if options.device == "cpu":
        os.environ.update(TORCHDYNAMO_DISABLE="1", DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    out, machine = options.out, hardware(options.device)
    out.mkdir(parents=True, exist_ok=True)
    (out / "ranks.log").write_text("")
    print(machine, report.method(options.device), sep="\n\n", end="\n\n", flush=True)
    command = " ".join(["python -m benchmarks", *sys.argv[1:]])
    whole = options.suite in ("headline", "full") and options.cases == ["*"]
    loads = balance.measure(options.split) if whole else {}
    results: list[report.Result] = []
    for case in cases:
        results.append(measure(case, out / "ranks.log"))
        print(report.case_report(results[-1]), end="\n\n", flush=True)
        record = {"command": command, "hardware": machine, "balance": loads, "cases": results}
        (out / "results.json").write_text(json.dumps(record, indent=1))
    print(*filter(None, [balance.describe(loads), report.summary(results)]), sep="\n\n")
    page = [f"`{command}` on {machine}.", report.summary(results, True), balance.describe(loads)]
    page += [
        *(report.case_report(result, True) for result in results),
        report.method(options.device),
    ]
    (out / "results.md").write_text("\n\n".join(filter(None, page)) + "\n", encoding="utf-8")
    try:
        from benchmarks import plot
    except ImportError as error:
        print(f"No plot: {error}")
    else:
        plot.draw(results, machine, out / "steps.png")
    print(f"\nThe results, and the ranks' own output, are in {out}")
    return any("failed" in result["rows"].get(OURS, {}) for result in results)


if __name__ == "__main__":
    sys.exit(main())
