"""Race preconditioned CG, Adam and Muon on the parametrization of a mesh for quad remeshing."""

import argparse
import sys
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from examples.preconditioners.field import cross_field
from examples.preconditioners.problem import Problem, settings
from examples.preconditioners.solvers import SOLVERS, Solver
from examples.preconditioners.surface import SUFFIXES, glue, pebble, read_mesh

TOLERANCE = 1e-5
ITERATIONS = 20_000
SUBDIVISIONS = (2, 4)


@dataclass(frozen=True)
class Run:
    gaps: np.ndarray  # (E − E_ref) / max(|E_ref|, 1), at the start and after each iteration
    setup: float  # CPU seconds
    seconds: float

    def __str__(self) -> str:
        missed = f", gap {self.gaps[-1]:.0e}" * bool(self.gaps[-1] > TOLERANCE)
        setup = f" + {1e3 * self.setup:,.1f}" * (self.setup >= 5e-5)
        return (
            f"{'>' * bool(missed)}{len(self.gaps) - 1:,} ({1e3 * self.seconds:,.1f}{setup}){missed}"
        )


def energy(x: np.ndarray, residual: np.ndarray, b: np.ndarray) -> float:
    return -0.5 * float(x @ (residual + b))  # needs no product with H


def reference_energy(problem: Problem) -> float:
    """Block-Jacobi PCG's energy, once its residual has shrunk by 1e-10."""
    b = problem.rhs
    if not b.any():
        return 0
    for x, r in islice(SOLVERS["Block-Jacobi PCG"](problem.hessian, b), ITERATIONS):
        if r @ r <= 1e-20 * (b @ b):
            return energy(x, r, b)
    raise ValueError("block-Jacobi PCG did not converge: the mesh is too large, or has slivers")


def race(solver: Solver, problem: Problem, reference: float, limit: int) -> Run:
    scale = max(abs(reference), 1)
    gaps, start = [-reference / scale], time.process_time()
    iterates = islice(solver(problem.hessian, problem.rhs), limit)
    ready = time.process_time()
    while gaps[-1] > TOLERANCE and (step := next(iterates, None)):
        gaps.append((energy(*step, problem.rhs) - reference) / scale)
    return Run(np.array(gaps), ready - start, time.process_time() - ready)


def table(results: dict[str, dict[str, Run]]) -> str:
    """Markdown, with a row for each solver and a column for each problem."""
    columns = [
        ["Solver", *SOLVERS],
        *([name, *map(str, r.values())] for name, r in results.items()),
    ]
    widths = [max(map(len, column)) for column in columns]
    rows = list(zip(*columns, strict=True))
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def plot(results: dict[str, dict[str, Run]]) -> Figure:
    figure = Figure(figsize=(11, 0.4 + 1.6 * len(results)), layout="constrained")
    panels = figure.subplots(len(results) // 2, 2, sharex=True, sharey=True, squeeze=False)
    for axes, (title, runs) in zip(panels.flat, results.items(), strict=True):
        for position, (name, run) in enumerate(runs.items()):
            style = "--" if name.startswith("Muon") else "-"
            color = f"C{position - 1}" if position else "black"
            axes.plot(run.gaps.clip(TOLERANCE / 10), style, color=color, label=name, linewidth=1.3)
        axes.axhline(TOLERANCE, color="gray", linewidth=0.6)
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set(title=title, yscale="log", ylim=(TOLERANCE / 2, 1.5))
    panels[0, 0].set_xlim(left=0)
    figure.supxlabel("Iterations")
    figure.supylabel("(E − E_ref) / max(|E_ref|, 1)")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def study(file: Path | None, limit: int) -> dict[str, dict[str, Run]]:
    results = {}
    for mesh in [read_mesh(file)] if file else map(pebble, SUBDIVISIONS):
        surface = glue(mesh)
        field = cross_field(surface)
        for setting, problem in settings(surface, field).items():
            name = f"{len(surface.corners):,} triangles, {setting}"
            print(
                f"{name}: {len(problem.rhs):,} unknowns, {np.count_nonzero(field.index)} "
                f"singularities, {field.seam.sum():,} seam edges",
                flush=True,
            )
            reference = reference_energy(problem)
            results[name] = {k: race(v, problem, reference, limit) for k, v in SOLVERS.items()}
    return results


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.preconditioners", description=__doc__)
    add = parser.add_argument
    add("mesh", nargs="?", type=Path, help=f"{' '.join(SUFFIXES)} (default: generated meshes)")
    add("--iterations", type=int, default=ITERATIONS, help="a solver's limit (%(default)s)")
    add("--plot", type=Path, default="runs/preconditioners.png", help="(%(default)s)")
    args = parser.parse_args(argv)
    if args.iterations < 1:
        parser.error("--iterations must be at least 1")
    if args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--plot must end in .png, .pdf or .svg")
    try:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        results = study(args.mesh, args.iterations)
        print(f"\nIterations (CPU milliseconds + set-up) to a gap of {TOLERANCE:g}:\n")
        print(table(results))
        plot(results).savefig(args.plot, dpi=80)
    except OSError as error:
        sys.exit(f"error: {error}")
    except ValueError as error:
        sys.exit(f"error: {args.mesh}: {error}")
    print(f"\nThe plot is in {args.plot}")
