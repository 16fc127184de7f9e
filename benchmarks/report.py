"""Results as plain tables and as Markdown."""

from collections.abc import Sequence
from typing import Any

from benchmarks.contenders import CONTENDERS, ENGINE, OURS

Result = dict[str, Any]  # a case's fields, and its `rows` by contender

METHOD = """\
Step: the slowest rank's median, with the contenders taking turns. Lead: the fastest other Muon's
step over ours. GFLOP: products as dispatched, on the busiest rank. Halved: the mean over the ranks
with symmetric products at half price; ours is the planner's own figure. Sent: a rank's mean, where
the ideal is one trip each way, or one all-gather under DDP. Calls: operators on local tensors,
views included. Scratch: the peak of all tensors but weights, gradients and state, persistent
buffers included. Efficiency (higher is better) and distance (lower is better) compare the first
update with the polar factor of a spiked gradient. Under ZeRO, DeepSpeed's Muon works in backward()
too, so all are measured on backward() plus step(); engine-alone is the same with no optimizer, and
only Sent has it taken off."""
ON_CPU = """\
On a CPU all are eager, with one thread for a rank. Scratch leaves out what BLAS, oneDNN and gloo
allocate for themselves. With AVX-512, our large products go through oneDNN and the peers' through
torch's BLAS, so compare GFLOP as well as time."""
ON_GPU = """\
On a GPU, calls and FLOPs are counted with torch.compile off, and Triton and CuTe kernels are not
seen. Scratch is the allocator's peak, which misses what CUDA graphs hold. Contenders set up side by
side, and take turns in heats of as many as fit in memory."""

COLUMNS = {  # heading: key, factor
    "step ms": ("step", 1e3),
    "GFLOP": ("flops", 1e-9),
    "halved": ("mean_halved_flops", 1e-9),
    "sent MB": ("mean_sent", 1e-6),
    "÷ ideal": ("over_ideal", 1),
    "calls": ("calls", 1),
    "scratch MB": ("scratch", 1e-6),
    "efficiency": ("efficiency", 1),
    "distance": ("distance", 1),
    "init ms": ("constructor", 1e3),
    "first ms": ("first_step", 1e3),
    "state_dict ms": ("state_dict", 1e3),
}


def lead(rows: dict[str, Any]) -> tuple[str, float] | None:
    """The fastest other Muon, and how many times as fast ours is."""
    peers = {n: row["step"] for n, row in rows.items() if CONTENDERS[n].modules and "step" in row}
    if not peers or "step" not in rows.get(OURS, {}):
        return None
    fastest = min(peers, key=peers.__getitem__)
    return fastest, peers[fastest] / rows[OURS]["step"]


def _number(value: float | None, factor: float = 1) -> str:
    if value is None:
        return "-"
    scaled = value * factor
    return f"{scaled:,.0f}" if abs(scaled) >= 100 else f"{round(scaled, 4):.3g}"


def table(lines: Sequence[Sequence[str]], markdown: bool) -> str:
    if markdown:
        rule = ["---", *["--:"] * (len(lines[0]) - 1)]
        return "\n".join(f"| {' | '.join(line)} |" for line in (lines[0], rule, *lines[1:]))
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
    )


def case_report(result: Result, markdown: bool = False) -> str:
    rows, ideal = result["rows"], result["ideal_bytes"]
    columns = {h: c for h, c in COLUMNS.items() if result["rounds"] or not h.endswith(" ms")}
    lines, remarks = [["contender", *columns]], list(result["remarks"])
    for name, row in rows.items():
        if "calls" in row or "step" in row:
            if ideal and "mean_sent" in row and name != ENGINE:
                row = {**row, "over_ideal": row["mean_sent"] / ideal}
            lines.append([name, *(_number(row.get(key), k) for key, k in columns.values())])
        remarks += [f"{name} {key}: {row[key]}" for key in ("skipped", "failed") if key in row]
        remarks += [f"{name}: {note}" for note in row.get("notes", ())]
    if best := lead(rows):
        remarks.insert(0, f"Lead over the fastest other Muon, {best[0]}: {best[1]:.2f}×")
    heading = (
        f"{result['name']}: {result['matrices']} matrices of {result['model']} at "
        f"{'width ' + str(result['width']) if result['width'] else 'full size'}, "
        f"{'half precision' if result['half'] else 'float32'}"
        + (f", over a link of {result['link']}" if result["link"] else "")
        + (f"; the ideal is {_number(ideal, 1e-6)} MB sent" if ideal else "")
    )
    parts = [f"### {heading}" if markdown else heading]
    parts += [table(lines, markdown)] if len(lines) > 1 else []
    parts += ["\n".join(f"- {remark}" for remark in remarks)] if remarks else []
    return ("\n\n" if markdown else "\n").join(parts)


def summary(results: Sequence[Result], markdown: bool = False) -> str:
    """One line for each case that has a step of ours."""
    lines = [["case", "muon_dist ms", "fastest other Muon", "its ms", "lead", "AdamW ms"]]
    for result in results:
        rows = result["rows"]
        peer, ratio = lead(rows) or ("-", None)
        ours, theirs, adamw = (rows.get(name, {}).get("step") for name in (OURS, peer, "adamw"))
        if ours:
            times = _number(ours, 1e3), peer, _number(theirs, 1e3)
            lines.append([result["name"], *times, f"{ratio:.2f}×" if ratio else "-"])
            lines[-1].append(_number(adamw, 1e3))
    return table(lines, markdown) if len(lines) > 1 else ""


def method(device: str) -> str:
    return f"{METHOD}\n{ON_CPU if device == 'cpu' else ON_GPU}"
