"""Scores `tpbench predict --op` against published NCCL measurements.

Each trial writes some of a machine's measurements as a report, and predicts others from it.
"""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import ask, rows_of, template

MIB = 1 << 20
# The sizes that the suite measures on a GPU.
SUITE_BYTES = [8, MIB, 8 * MIB, 64 * MIB, 256 * MIB]
IN_RANGE_TARGET = 0.8


@dataclass(frozen=True)
class Machine:
    file: str
    run: str
    per_node: int
    fitted: bool
    # GB/s per GPU: the bus bandwidth of a node's largest ring, and the NIC's line rate.
    intra_node: int
    inter_node: int


MACHINES = [
    Machine("nccl_nvswitch.csv", "a100_sxm-nccl2.27.3", 8, True, 230, 25),
    Machine("nccl_nvswitch.csv", "h100_sxm-nccl2.29.2", 8, True, 365, 50),
    *(Machine("nccl_h100_ib.csv", f"N10_G{gpus}", gpus, True, 365, 50) for gpus in (1, 2, 4, 8)),
    Machine("nccl_nvswitch.csv", "h200_sxm-nccl2.29.2", 8, False, 365, 50),
    Machine("nccl_azure_a100.csv", "echo", 8, False, 230, 25),
    Machine("nccl_sailor_gh200.csv", "torch-host-timed", 4, False, 345, 25),
    Machine("nccl_cscs_docs_gh200.csv", "communication/nccl.md#0", 4, False, 345, 25),
]


@dataclass(frozen=True)
class Point:
    op: str
    ranks: int
    size: int
    seconds: float


@dataclass(frozen=True)
class Trial:
    given: list[Point]
    asked: list[Point]
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Score:
    error: float
    in_range: bool


def load(folder: Path, machine: Machine) -> list[Point]:
    rows = [row for row in rows_of(folder / machine.file) if row["run"] == machine.run]
    return [
        Point(row["op"], int(row["gpus"]), int(row["bytes"]), float(row["us"]) / 1e6)
        for row in rows
    ]


def nearest(curve: list[Point], size: int) -> Point:
    return min(curve, key=lambda point: max(point.size / size, size / point.size))


def as_suite(points: list[Point]) -> list[Point]:
    """Of each curve, the points nearest to the suite's sizes."""
    chosen = []
    for op, ranks in dict.fromkeys((point.op, point.ranks) for point in points):
        curve = [point for point in points if (point.op, point.ranks) == (op, ranks)]
        chosen += [nearest(curve, size) for size in SUITE_BYTES]
    return list(dict.fromkeys(chosen))


def sized(points: list[Point], smallest: int) -> list[Point]:
    """Up to 1 GiB. nccl-tests rounds a size down a little where the ranks do not divide it."""
    return [point for point in points if 0.99 * smallest <= point.size <= 1024 * MIB]


def between_sizes(machine: Machine, points: list[Point]) -> Iterator[Trial]:
    in_node = [point for point in points if point.ranks <= machine.per_node]
    given = as_suite(in_node)
    yield Trial(
        given, [p for p in sized(in_node, MIB) if p not in given and p.size < SUITE_BYTES[-1]]
    )


def larger_sizes(_: Machine, points: list[Point]) -> Iterator[Trial]:
    yield Trial(as_suite(points), sized(points, 2 * SUITE_BYTES[-1]))


def more_nodes(machine: Machine, points: list[Point]) -> Iterator[Trial]:
    for nodes in (2, 4):
        widest = nodes * machine.per_node
        if any(point.ranks == widest for point in points):
            given = as_suite([point for point in points if point.ranks <= widest])
            yield Trial(
                given,
                [point for point in sized(points, 64 * MIB) if widest < point.ranks <= 8 * widest],
            )


def part_of_a_node(machine: Machine, points: list[Point]) -> Iterator[Trial]:
    given = as_suite([point for point in points if point.ranks == machine.per_node])
    yield Trial(given, [point for point in sized(points, MIB) if point.ranks < machine.per_node])


def other_collectives(_: Machine, points: list[Point]) -> Iterator[Trial]:
    given = as_suite([point for point in points if point.op == "all-reduce"])
    yield Trial(given, [point for point in sized(points, MIB) if point.op != "all-reduce"])


def flags_alone(machine: Machine, points: list[Point]) -> Iterator[Trial]:
    rates = (
        f"--intra-node-bandwidth={machine.intra_node}G",
        f"--inter-node-bandwidth={machine.inter_node}G",
    )
    yield Trial([], sized(points, MIB), rates)


@dataclass(frozen=True)
class Question:
    title: str
    trials: Callable[[Machine, list[Point]], Iterator[Trial]]
    mean_target: float = float("inf")
    worst_target: float = float("inf")


QUESTIONS = [
    Question("inside a node, between measured sizes, from 1 MiB", between_sizes, 0.1),
    Question("up to 8 times as many nodes, 64 MiB to 1 GiB", more_nodes, 0.1, 0.3),
    Question("512 MiB to 1 GiB, at a measured width", larger_sizes),
    Question("part of a node from the whole node, from 1 MiB", part_of_a_node),
    Question("all-gather and reduce-scatter from all-reduce, from 1 MiB", other_collectives),
    Question("from the two bandwidth flags alone, from 1 MiB", flags_alone),
]


def result_of(point: Point) -> dict[str, Any]:
    return {
        "case": f"collective/cuda/{point.op}/nccl/fp32/{point.size}/ranks{point.ranks}",
        "benchmark": "collective",
        "device": "cuda",
        "params": {"op": point.op, "comm": "nccl", "dtype": "fp32", "bytes": point.size},
        "resolved": {"comm": "nccl", "method": "nccl-tests"},
        "rank_count": point.ranks,
        "members": f"0-{point.ranks - 1}",
        "status": "passed",
        "labels": [],
        "check": {"error": 0.0, "limit": 1e-6, "coverage": 1.0},
        "seconds": dict.fromkeys(["median", "mean", "min", "p95"], point.seconds) | {"samples": 1},
        "metrics": {"bytes_per_second": point.size / point.seconds},
        "per_rank": {"seconds": [point.seconds] * point.ranks},
    }


def report_of(machine: Machine, points: list[Point]) -> dict[str, Any]:
    report = template()
    ranks = max([2 * machine.per_node, *(point.ranks for point in points)])
    seats = [divmod(rank, machine.per_node) for rank in range(ranks)]
    first = report["ranks"][0]
    report["ranks"] = [
        first | {"rank": rank, "host": f"n{node}", "local_rank": local}
        for rank, (node, local) in enumerate(seats)
    ]
    return report | {"results": [result_of(point) for point in points]}


def score(binary: Path, machine: Machine, trial: Trial) -> list[Score]:
    def listed(flag: str, values: list[Any]) -> str:
        return f"--{flag}=" + ",".join(map(str, dict.fromkeys(values)))

    asked = [
        listed("op", [point.op for point in trial.asked]),
        listed("ranks", [point.ranks for point in trial.asked]),
        listed("bytes", [point.size for point in trial.asked]),
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(report_of(machine, trial.given), file)
        file.flush()
        results = ask(binary, ["predict", file.name, *asked, *trial.flags])["results"]
    predicted = {
        (one["params"]["op"], one["rank_count"], one["params"]["bytes"]): one for one in results
    }
    scores = []
    for point in trial.asked:
        seconds = predicted[point.op, point.ranks, point.size]["seconds"]
        error = abs(seconds["median"] / point.seconds - 1)
        scores.append(Score(error, seconds["min"] <= point.seconds <= seconds["p95"]))
    return scores


def share_in_range(scores: list[Score]) -> float:
    return statistics.mean(one.in_range for one in scores)


def cell(scores: list[Score]) -> str:
    if not scores:
        return "no data"
    errors = [one.error for one in scores]
    return f"{statistics.mean(errors):.1%} / {max(errors):.0%} / {share_in_range(scores):.0%} of {len(scores)}"


def print_table(binary: Path, folder: Path) -> list[str]:
    """Returns the targets that were missed on the machines that the model was not fitted to."""
    missed = []
    all_held_out = []
    print("| predicted | fitted machines | other machines |\n|---|---|---|")
    for question in QUESTIONS:
        fitted: list[Score] = []
        held_out: list[Score] = []
        for machine in MACHINES:
            for trial in question.trials(machine, load(folder, machine)):
                if trial.asked:
                    (fitted if machine.fitted else held_out).extend(score(binary, machine, trial))
        print(f"| {question.title} | {cell(fitted)} | {cell(held_out)} |")
        errors = [one.error for one in held_out]
        if statistics.mean(errors) > question.mean_target or max(errors) > question.worst_target:
            missed.append(question.title)
        all_held_out += held_out
    share = share_in_range(all_held_out)
    print(
        f"\nOf all {len(all_held_out)} times on the other machines, {share:.0%} are inside the range."
    )
    if share < IN_RANGE_TARGET:
        missed.append("the share of times in range")
    return missed
