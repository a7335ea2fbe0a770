"""Scores `tpbench plan` against published training steps.

Each machine is described by its rates alone, so `plan` sees none of its steps.
"""

import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import ask, rows_of, template

VTRAIN = "step_vtrain_a100.csv"
SAILOR = "step_sailor_gh200.csv"
PICK_TARGET = 1.05
FACTOR_TARGET = (0.9, 1.4)
ERROR_TARGET = 0.08
# Both sources ran Megatron-DeepSpeed, whose attention is unfused and whose collectives block.
AS_RUN = ("--attention=unfused", "--no-overlap")


@dataclass(frozen=True)
class Machine:
    name: str
    sms: int
    memory_gib: int
    dtype: str
    peak_flops: float
    gemm_flops: float
    memory_bytes_per_second: float
    flags: tuple[str, ...]


A100 = Machine(
    name="A100",
    sms=108,
    memory_gib=80,
    dtype="bf16",
    peak_flops=312e12,
    gemm_flops=264e12,
    memory_bytes_per_second=1.75e12,
    flags=(
        "--ranks-per-node=8",
        "--intra-node-topology=switch",
        "--intra-node-bandwidth=230G",
        "--inter-node-bandwidth=12.5G",
        "--recompute=full",
    ),
)
GH200 = Machine(
    name="GH200",
    sms=132,
    memory_gib=95,
    # Sailor's job script asks for no 16-bit type. The rate is an H200's, sustained.
    dtype="tf32",
    peak_flops=535e12,
    gemm_flops=342e12,
    memory_bytes_per_second=3.7e12,
    flags=(
        "--ranks-per-node=4",
        "--intra-node-topology=mesh",
        "--intra-node-bandwidth=345G",
        "--inter-node-bandwidth=25G",
        "--recompute=none",
    ),
)


@dataclass(frozen=True)
class Model:
    hidden: int
    heads: int
    layers: int
    seq_len: int
    vocabulary: int = 50304


@dataclass(frozen=True)
class Job:
    """What `plan` is asked once. Its steps differ only in their layouts."""

    model: Model
    gpus: int
    global_batch: int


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


def step_of(row: dict[str, str], model: Model, seconds: float) -> Step:
    layout = Layout(int(row["tp"]), int(row["pp"]), int(row["micro_batch"]))
    job = Job(model, layout.tp * layout.pp * int(row["dp"]), int(row["global_batch"]))
    return Step(job, layout, seconds)


def cases(folder: Path) -> Iterator[Case]:
    def vtrain(**wanted: str) -> list[Step]:
        return [
            step_of(
                row,
                Model(int(row["hidden"]), int(row["heads"]), int(row["layers"]), int(row["seq"])),
                float(row["step_ms"]) / 1e3,
            )
            for row in rows_of(folder / VTRAIN)
            if wanted.items() <= row.items()
        ]

    def sailor(name: str, model: Model) -> list[Step]:
        rows = rows_of(folder / SAILOR)
        return [step_of(row, model, float(row["step_s"])) for row in rows if row["model"] == name]

    neo = sailor("GPT-NEO", Model(hidden=2560, heads=32, layers=32, seq_len=2048))
    opt = sailor("OPT-350", Model(hidden=1024, heads=16, layers=24, seq_len=2048))
    yield Case("GPT 3.6B on 64 A100", A100, vtrain(set="multi", hidden="3072"))
    yield Case("GPT 39B on 512 A100", A100, vtrain(set="multi", hidden="8192"))
    yield Case("16 small GPTs on up to 8 A100", A100, vtrain(set="single"))
    yield Case("GPT-Neo 2.7B on 8 to 256 GH200", GH200, neo)
    yield Case("OPT 350M on 4 to 128 GH200", GH200, opt)


def report_of(machine: Machine) -> dict[str, Any]:
    """One GPU, with one sustained GEMM and STREAM's triad."""
    report = template()
    report["ranks"][0]["device"] |= {
        "name": machine.name,
        "multiprocessors": machine.sms,
        "memory_bytes": machine.memory_gib << 30,
        "peak_flops_per_second": {machine.dtype: machine.peak_flops},
    }

    def at_rate(prefix: str, metric: str, rate: float) -> dict[str, Any]:
        result: dict[str, Any] = next(r for r in report["results"] if r["case"].startswith(prefix))
        return result | {"metrics": {metric: rate}}

    gemm = "gemm/cuda/best/bf16/nt/8192x8192x8192/sustained"
    results = [
        at_rate(gemm, "flops_per_second", machine.gemm_flops),
        at_rate("stream/cuda/triad", "bytes_per_second", machine.memory_bytes_per_second),
    ]
    results[0]["params"]["dtype"] = machine.dtype
    return report | {"results": results}


def plan(
    binary: Path, machine: Machine, job: Job, flags: tuple[str, ...]
) -> dict[Layout, dict[str, Any]]:
    config = {
        "model_type": "gpt2",
        "n_embd": job.model.hidden,
        "n_head": job.model.heads,
        "n_layer": job.model.layers,
        "n_positions": job.model.seq_len,
        "vocab_size": job.model.vocabulary,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "report.json").write_text(json.dumps(report_of(machine)))
        asked = ["plan", f"{folder}/report.json", f"--model={folder}", "--zero=0"]
        asked += [f"--gpus={job.gpus}", f"--global-batch={job.global_batch}"]
        report = ask(binary, [*asked, f"--dtype={machine.dtype}", *machine.flags, *flags])
    return {Layout(one["tp"], one["pp"], one["micro_batch"]): one for one in report["layouts"]}


def score(binary: Path, case: Case, flags: tuple[str, ...]) -> Score:
    jobs = dict.fromkeys(step.job for step in case.steps)
    plans = {job: plan(binary, case.machine, job, flags) for job in jobs}

    def predicted(step: Step) -> float:
        return float(plans[step.job][step.layout]["seconds"])

    def pick(steps: list[Step]) -> float:
        return min(steps, key=predicted).seconds / min(step.seconds for step in steps)

    def factor(model: Model) -> float:
        steps = [step for step in case.steps if step.job.model == model]
        return statistics.median(step.seconds / predicted(step) for step in steps)

    by_job = [[step for step in case.steps if step.job == job] for job in jobs]
    factors = {model: factor(model) for model in dict.fromkeys(job.model for job in jobs)}
    errors = [abs(factors[s.job.model] * predicted(s) / s.seconds - 1) for s in case.steps]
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
