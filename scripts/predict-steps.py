#!/usr/bin/env python3
"""Scores `tpbench plan` against published training steps, and prints the table in docs/plan.md.

Each machine is described by its rates alone, so `plan` sees none of its steps.
"""

import argparse
import csv
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TEMPLATE = Path(__file__).resolve().parent.parent / "results" / "h200-suite.json"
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
    held_out: bool


@dataclass(frozen=True)
class Score:
    # The real step of the layout that `plan` picks, over the best real one, in the worst job.
    pick: float
    # The median of real over predicted.
    factor: float
    # The mean error once the predictions are multiplied by the factor.
    error: float
    # Every measured layout did fit.
    said_not_to_fit: int

    def missed_targets(self) -> list[str]:
        low, high = FACTOR_TARGET
        is_met = {
            "pick": self.pick <= PICK_TARGET,
            "factor": low <= self.factor <= high,
            "error": self.error <= ERROR_TARGET,
            "fit": self.said_not_to_fit == 0,
        }
        return [target for target, met in is_met.items() if not met]


def rows_of(file: Path) -> list[dict[str, str]]:
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def step_of(row: dict[str, str], model: Model, seconds: float) -> Step:
    layout = Layout(int(row["tp"]), int(row["pp"]), int(row["micro_batch"]))
    job = Job(model, layout.tp * layout.pp * int(row["dp"]), int(row["global_batch"]))
    return Step(job, layout, seconds)


def cases(folder: Path) -> Iterator[Case]:
    def vtrain(hidden: int) -> list[Step]:
        return [
            step_of(
                row,
                Model(hidden, int(row["heads"]), int(row["layers"]), int(row["seq"])),
                float(row["step_ms"]) / 1e3,
            )
            for row in rows_of(folder / "step_vtrain_a100.csv")
            if int(row["hidden"]) == hidden
        ]

    def sailor(name: str, model: Model) -> list[Step]:
        rows = rows_of(folder / "step_sailor_gh200.csv")
        return [step_of(row, model, float(row["step_s"])) for row in rows if row["model"] == name]

    neo = sailor("GPT-NEO", Model(hidden=2560, heads=32, layers=32, seq_len=2048))
    opt = sailor("OPT-350", Model(hidden=1024, heads=16, layers=24, seq_len=2048))
    yield Case("GPT 3.6B on 64 A100", A100, vtrain(3072), held_out=False)
    yield Case("GPT 39B on 512 A100", A100, vtrain(8192), held_out=True)
    yield Case("GPT-Neo 2.7B on 8 to 256 GH200", GH200, neo, held_out=True)
    yield Case("OPT 350M on 4 to 128 GH200", GH200, opt, held_out=True)


def report_of(machine: Machine) -> dict[str, Any]:
    """One GPU, with one sustained GEMM and STREAM's triad."""
    report: dict[str, Any] = json.loads(TEMPLATE.read_text())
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
    return report | {"results": results, "scaling": [], "findings": []}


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
        command = [str(binary.resolve()), "plan", f"{folder}/report.json", f"--model={folder}"]
        command += [f"--gpus={job.gpus}", f"--global-batch={job.global_batch}", "--zero=0"]
        command += [f"--dtype={machine.dtype}", *machine.flags, *flags, "--format=json"]
        report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {Layout(one["tp"], one["pp"], one["micro_batch"]): one for one in report["layouts"]}


def score(binary: Path, case: Case, flags: tuple[str, ...]) -> Score:
    jobs = dict.fromkeys(step.job for step in case.steps)
    plans = {job: plan(binary, case.machine, job, flags) for job in jobs}

    def predicted(step: Step) -> float:
        return float(plans[step.job][step.layout]["seconds"])

    def pick(job: Job) -> float:
        steps = [step for step in case.steps if step.job == job]
        return min(steps, key=predicted).seconds / min(step.seconds for step in steps)

    factor = statistics.median(step.seconds / predicted(step) for step in case.steps)
    errors = [abs(factor * predicted(step) / step.seconds - 1) for step in case.steps]
    too_large = sum(not plans[step.job][step.layout]["fits"] for step in case.steps)
    return Score(max(map(pick, jobs)), factor, statistics.mean(errors), too_large)


def cell(one: Score) -> str:
    return f"{one.pick:.2f} / {one.factor:.2f} / {one.error:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("tpbench"))
    parser.add_argument("data", type=Path, help="a folder with the files that docs/plan.md lists")
    arguments = parser.parse_args()
    for name in ("step_vtrain_a100.csv", "step_sailor_gh200.csv"):
        if not (arguments.data / name).is_file():
            parser.error(f"{arguments.data} has no {name}: see docs/plan.md")
    print("| model | held out | steps | as run | targets missed | with the default flags |")
    print("|---|---|---|---|---|---|")
    for case in cases(arguments.data):
        as_run = score(arguments.binary, case, AS_RUN)
        cells = [case.title, "yes" if case.held_out else "no", str(len(case.steps)), cell(as_run)]
        cells.append(", ".join(as_run.missed_targets()) or "none")
        cells.append(cell(score(arguments.binary, case, ())))
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
