"""Scores `tpbench plan` against today's jobs on H100s: their steps, their memory and their layouts."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import rows_of
from .plans import H100, Job, Model, plan

PUBLISHED = "step_published.csv"
BRIDGE = "step_megatron_bridge_h100.csv"
NANOTRON = "step_nanotron_h100.csv"
FILES = (PUBLISHED, BRIDGE, NANOTRON)
SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn")

MEMORY_TARGET = (0.97, 1.08)
FACTOR_TARGET = (1.0, 1.3)
ERROR_TARGET = 0.06
RECIPE_TARGET = 1.05
LLAMA = {
    "LLAMA3_70B": Model(80, 8192, 64, 8, 28672, True, 128256, False),
    "LLAMA3.1_405B": Model(126, 16384, 128, 8, 53248, True, 128256, False),
}


@dataclass(frozen=True)
class Run:
    source: str
    job: Job
    dtype: str
    # The flags that leave `plan` only the layout that ran.
    layout: tuple[str, ...]
    seconds: float
    memory_gib: float | None = None

    def predicted(self, binary: Path) -> dict[str, Any]:
        """Where the virtual stages were not published, the fastest number of them."""
        return plan(binary, H100, self.job, [f"--dtype={self.dtype}", *self.layout])[0]


@dataclass(frozen=True)
class Line:
    title: str
    figure: str
    # None where there is no target.
    is_met: bool | None


def layout_of(row: dict[str, str]) -> tuple[str, ...]:
    columns = {
        "tp": "tp",
        "pp": "pp",
        "cp": "cp",
        "virtual-stages": "vp",
        "micro-batch": "micro_batch",
    }
    flags = [f"--{flag}={row[column]}" for flag, column in columns.items() if row[column]]
    divides_tokens = "false" if row.get("sequence_parallel") == "0" else "true"
    return (*flags, f"--sequence-parallel={divides_tokens}", "--recompute=none", "--zero=1")


def runs_of(folder: Path) -> Iterator[Run]:
    def job(row: dict[str, str], model: Model) -> Job:
        return Job(model, int(row["seq"]), int(row["gpus"]), int(row["global_batch"]))

    for row in rows_of(folder / PUBLISHED):
        if row["source"] == "torchtitan":
            continue
        layers, hidden, heads, kv_heads, ffn = (int(row[key]) for key in SIZES)
        is_gated = row["gated"] == "1"
        is_tied = row["tied"] == "1"
        model = Model(
            layers, hidden, heads, kv_heads, ffn, is_gated, int(row["vocabulary"]), is_tied
        )
        memory = float(row["memory_gib"]) if row["memory_gib"] else None
        seconds = float(row["step_s"])
        yield Run(row["source"], job(row, model), "bf16", layout_of(row), seconds, memory)
    for row in rows_of(folder / BRIDGE):
        own = job(row, LLAMA[row["model"]])
        seconds = own.global_batch * own.seq_len / own.gpus / float(row["tokens_per_s_per_gpu"])
        yield Run("bridge", own, "fp8", layout_of(row), seconds)


def span(values: list[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f}"


def within(values: list[float], target: tuple[float, float]) -> bool:
    return target[0] <= min(values) and max(values) <= target[1]


def memory(binary: Path, runs: list[Run]) -> Line:
    ratios = [
        run.predicted(binary)["memory_bytes"] / 2**30 / run.memory_gib
        for run in runs
        if run.memory_gib
    ]
    title = f"Megatron-LM's {len(ratios)} peaks of memory: predicted over real"
    return Line(title, span(ratios), within(ratios, MEMORY_TARGET))


def steps(binary: Path, runs: list[Run]) -> Iterator[Line]:
    titles = {"dgxc": "DGX Cloud, bf16", "megatron-readme": "GPT, bf16", "bridge": "Bridge, fp8"}
    # From 8 billion parameters up. The GPTs of 1.7 and 7.1 billion are the only ones under 32 layers.
    large = [run for run in runs if run.job.model.layers >= 32]
    every = []
    for source, title in titles.items():
        own = [run for run in large if run.source == source]
        ratios = [run.seconds / run.predicted(binary)["seconds"] for run in own]
        every += ratios
        title = f"{title}, {len(own)} steps: real over predicted"
        yield Line(title, span(ratios), within(ratios, FACTOR_TARGET))
    factor = statistics.median(every)
    error = statistics.mean(abs(factor / ratio - 1) for ratio in every)
    figure = f"{error:.1%} after {factor:.2f}"
    yield Line("All those steps: mean error after one factor", figure, error <= ERROR_TARGET)


def recipes(binary: Path, runs: list[Run]) -> Iterator[Line]:
    for name, model in zip(("70B", "405B"), LLAMA.values(), strict=True):
        for dtype in ("bf16", "fp8"):
            own = {run.job: run for run in runs if run.job.model == model and run.dtype == dtype}
            widths = set()
            ratios = []
            for job, run in own.items():
                layouts = plan(binary, H100, job, [f"--dtype={dtype}"])
                first = next(layout for layout in layouts if layout["recommended"])
                theirs = run.predicted(binary)
                widths.add((first["tp"], theirs["tp"]))
                ratios.append(theirs["seconds"] / first["seconds"])
            figure = ", ".join(f"tp {ours} for {theirs}" for ours, theirs in sorted(widths))
            yield Line(
                f"Llama 3 {name} in {dtype}: the recommended tp, and the recipe's step over ours",
                f"{figure}; {max(ratios):.2f}",
                all(ours == theirs for ours, theirs in widths) and max(ratios) <= RECIPE_TARGET,
            )


def nanotron(binary: Path, folder: Path) -> Iterator[Line]:
    """Each job is asked only for layouts that nanotron can run, and ranks those that it tried."""
    flags = [
        "--sequence-parallel",
        "--recompute=none",
        "--zero=0,1",
        "--virtual-stages=1",
        "--cp=1",
    ]
    keys = ("tp", "pp", "micro_batch", "zero")
    jobs: dict[Job, dict[tuple[int, ...], bool]] = {}
    for row in rows_of(folder / NANOTRON):
        if row["model"] in ("8B", "80B"):
            layers, hidden, heads, ffn = (int(row[k]) for k in ("layers", "hidden", "heads", "ffn"))
            model = Model(layers, hidden, heads, heads, ffn, True, 131072, False)
            job = Job(model, 4096, int(row["gpus"]), int(row["global_batch"]))
            layout = tuple(int(row[key]) for key in keys)
            tried = jobs.setdefault(job, {})
            tried[layout] = tried.get(layout, False) or row["status"] == "ok"
    firsts = []
    others = []
    for job, tried in jobs.items():
        layouts = plan(binary, H100, job, flags)
        roomy = [
            tuple(one[key] for key in keys) for one in layouts if one["fits"] and not one["tight"]
        ]
        ran = [tried[layout] for layout in roomy if layout in tried]
        firsts += ran[:1]
        others += ran
    for title, ran in (("first choices", firsts), ("layouts with headroom", others)):
        figure = f"{ran.count(False)} of {len(ran)}"
        yield Line(f"nanotron's 8B and 80B: {title} that failed", figure, None)


def print_table(binary: Path, folder: Path) -> None:
    runs = list(runs_of(folder))
    lines = [memory(binary, runs), *steps(binary, runs), *recipes(binary, runs)]
    print("| score | figure | target |")
    print("|---|---|---|")
    for line in [*lines, *nanotron(binary, folder)]:
        verdict = {True: "met", False: "missed", None: "none"}[line.is_met]
        print(f"| {line.title} | {line.figure} | {verdict} |")
