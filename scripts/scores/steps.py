"""Scores `tpbench plan` against sweeps of layouts that ran on Megatron-DeepSpeed.

Each machine is described by its rates alone, so `plan` sees none of its steps.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import rows_of
from .plans import A100, GH200, Job, Machine, Model, plan

VTRAIN = "step_vtrain_a100.csv"
SAILOR = "step_sailor_gh200.csv"
PICK_TARGET = 1.05
FACTOR_TARGET = (0.9, 1.4)
ERROR_TARGET = 0.08
LAYOUTS = ("--zero=0", "--virtual-stages=1", "--cp=1", "--sequence-parallel=false")
# Megatron-DeepSpeed's attention is unfused, and its collectives block.
AS_RUN = ("--attention=unfused", "--no-overlap")
VTRAIN_FLAGS = ("--recompute=full", "--gradients=bf16")
# Sailor's job script asks for no 16-bit type.
SAILOR_FLAGS = ("--recompute=none", "--dtype=tf32")


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int
    micro_batch: int


@dataclass(frozen=True)
class Step:
    job: Job
    layout: Layout
    seconds: float


@dataclass(frozen=True)
class Case:
    title: str
    machine: Machine
    flags: tuple[str, ...]
    steps: list[Step]


@dataclass(frozen=True)
class Score:
    # For each job with several layouts: the real step of the one that `plan` picks, over the best real one.
    picks: list[float]
    # For each model: the median of real over predicted.
    factors: list[float]
    # The mean error once the predictions are multiplied by their model's factor.
    error: float
    # Every measured layout did fit.
    said_not_to_fit: int

    def missed_targets(self) -> list[str]:
        low, high = FACTOR_TARGET
        is_met = {
            "pick": max(self.picks) <= PICK_TARGET,
            "factor": all(low <= factor <= high for factor in self.factors),
            "error": self.error <= ERROR_TARGET,
            "fit": self.said_not_to_fit == 0,
        }
        return [target for target, met in is_met.items() if not met]


def step_of(row: dict[str, str], model: Model, seq_len: int, seconds: float) -> Step:
    layout = Layout(int(row["tp"]), int(row["pp"]), int(row["micro_batch"]))
    job = Job(model, seq_len, layout.tp * layout.pp * int(row["dp"]), int(row["global_batch"]))
    return Step(job, layout, seconds)


def cases(folder: Path) -> Iterator[Case]:
    def vtrain(**wanted: str) -> list[Step]:
        return [
            step_of(
                row,
                Model.gpt(int(row["layers"]), int(row["hidden"]), int(row["heads"])),
                int(row["seq"]),
                float(row["step_ms"]) / 1e3,
            )
            for row in rows_of(folder / VTRAIN)
            if wanted.items() <= row.items()
        ]

    def sailor(name: str, model: Model) -> list[Step]:
        rows = rows_of(folder / SAILOR)
        return [
            step_of(row, model, 2048, float(row["step_s"])) for row in rows if row["model"] == name
        ]

    neo = sailor("GPT-NEO", Model.gpt(layers=32, hidden=2560, heads=32))
    opt = sailor("OPT-350", Model.gpt(layers=24, hidden=1024, heads=16))
    yield Case("GPT 3.6B on 64 A100", A100, VTRAIN_FLAGS, vtrain(set="multi", hidden="3072"))
    yield Case("GPT 39B on 512 A100", A100, VTRAIN_FLAGS, vtrain(set="multi", hidden="8192"))
    yield Case("16 small GPTs on up to 8 A100", A100, VTRAIN_FLAGS, vtrain(set="single"))
    yield Case("GPT-Neo 2.7B on 8 to 256 GH200", GH200, SAILOR_FLAGS, neo)
    yield Case("OPT 350M on 4 to 128 GH200", GH200, SAILOR_FLAGS, opt)


def score(binary: Path, case: Case, flags: tuple[str, ...]) -> Score:
    jobs = dict.fromkeys(step.job for step in case.steps)

    def by_layout(job: Job) -> dict[Layout, dict[str, Any]]:
        layouts = plan(binary, case.machine, job, [*LAYOUTS, *case.flags, *flags])
        return {Layout(one["tp"], one["pp"], one["micro_batch"]): one for one in layouts}

    plans = {job: by_layout(job) for job in jobs}

    def predicted(step: Step) -> float:
        return float(plans[step.job][step.layout]["seconds"])

    def pick(steps: list[Step]) -> float:
        return min(steps, key=predicted).seconds / min(step.seconds for step in steps)

    def kind(step: Step) -> tuple[Model, int]:
        return step.job.model, step.job.seq_len

    def factor(wanted: tuple[Model, int]) -> float:
        steps = [step for step in case.steps if kind(step) == wanted]
        return statistics.median(step.seconds / predicted(step) for step in steps)

    by_job = [[step for step in case.steps if step.job == job] for job in jobs]
    factors = {one: factor(one) for one in dict.fromkeys(map(kind, case.steps))}
    errors = [abs(factors[kind(s)] * predicted(s) / s.seconds - 1) for s in case.steps]
    return Score(
        picks=[pick(steps) for steps in by_job if len(steps) > 1],
        factors=list(factors.values()),
        error=statistics.mean(errors),
        said_not_to_fit=sum(not plans[step.job][step.layout]["fits"] for step in case.steps),
    )


def cell(one: Score) -> str:
    def joined(word: str, first: float, second: float) -> str:
        return word.join(dict.fromkeys([f"{first:.2f}", f"{second:.2f}"]))

    picks = joined(", worst ", statistics.mean(one.picks), max(one.picks))
    return f"{picks} / {joined(' to ', min(one.factors), max(one.factors))} / {one.error:.1%}"


def print_table(binary: Path, folder: Path) -> None:
    print(
        "| model | steps | as run | targets missed | as run, with 10 us launches | default flags |"
    )
    print("|---|---|---|---|---|---|")
    for case in cases(folder):
        as_run = score(binary, case, AS_RUN)
        missed = ", ".join(as_run.missed_targets()) or "none"
        others = [score(binary, case, flags) for flags in ((*AS_RUN, "--launch-overhead=10us"), ())]
        cells = [case.title, str(len(case.steps)), cell(as_run), missed, *map(cell, others)]
        print("| " + " | ".join(cells) + " |")
