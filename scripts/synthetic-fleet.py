#!/usr/bin/env python3
"""Prints a made-up report of many ranks, grown from a real one of one GPU, to try the readers on.

Nodes have four ranks, eight nodes share a switch, and every time has 1% of noise.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

NODE, NOISE, SLOW_RANK, SLOWDOWN = 4, 0.01, 42, 1.3
SWITCH_RANKS, SLOW_SWITCH, SWITCH_SLOWDOWN = 8 * NODE, 5, 1.8
# Up to this many ranks, every two nodes have a measured link.
ALL_PAIRS_RANKS = 256
LINK_RATES = {"intra-node": 130e9, "inter-node": 24e9}
LATENCY = 2e-6


def seat(real: dict[str, Any], rank: int) -> dict[str, Any]:
    node, local = divmod(rank, NODE)
    device = real["device"] | {"uuid": f"GPU-{rank:032x}", "pci": f"00{local}9:01:00.0"}
    place = {"rank": rank, "host": f"nid{node:06}", "local_rank": local, "numa": [local]}
    cores = {"cpus": f"{72 * local}-{72 * local + 71}", "host_cores": 288, "visible_gpus": NODE}
    switches = ["spine", f"leaf{rank // SWITCH_RANKS}"]
    return real | place | cores | {"device": device, "switches": switches}


def pairs_on(link: str, ranks: int) -> list[tuple[int, int]]:
    if link == "inter-node" and ranks <= ALL_PAIRS_RANKS:
        return [(a, b) for a, b in itertools.combinations(range(ranks), 2) if (b - a) % NODE == 0]
    if link == "inter-node":
        return [(rank, (rank + NODE) % ranks) for rank in range(ranks)]
    nodes = (range(first, first + NODE) for first in range(0, ranks, NODE))
    return [pair for node in nodes for pair in itertools.combinations(node, 2)]


def with_pairs(skipped: dict[str, Any], link: str, ranks: int, faults: list[str]) -> dict[str, Any]:
    def slowdown(pair: tuple[int, int]) -> float:
        crosses = link == "inter-node" and any(end // SWITCH_RANKS == SLOW_SWITCH for end in pair)
        return (SWITCH_SLOWDOWN if crosses and "switch" in faults else 1) * random.gauss(1, NOISE)

    params = skipped["params"] | {"link": link}
    seconds = LATENCY + params["bytes"] / LINK_RATES[link]
    pairs = [
        {"ranks": pair, "link": link, "seconds": seconds * slowdown(pair)}
        for pair in pairs_on(link, ranks)
    ]
    return {key: value for key, value in skipped.items() if key != "reason"} | {
        "case": skipped["case"].replace("intra-node", link),
        "params": params,
        "status": "passed",
        "rank_count": 2,
        "seconds": dict.fromkeys(["median", "mean", "min", "p95"], seconds) | {"samples": 5},
        "metrics": {"bytes_per_second": params["bytes"] / seconds} if "window" in params else {},
        "pairs": pairs,
    }


def on_all(result: dict[str, Any], ranks: int, faults: list[str]) -> dict[str, Any]:
    median = result["seconds"]["median"]
    times = [median * random.gauss(1, NOISE) for _ in range(ranks)]
    if "rank" in faults:
        times[SLOW_RANK] *= SLOWDOWN
    per_rank = {"seconds": times, "telemetry": result["per_rank"].get("telemetry", []) * ranks}
    return result | {"members": f"0-{ranks - 1}", "per_rank": per_rank}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("nodes", type=int)
    parser.add_argument(
        "--faults",
        nargs="*",
        choices=["rank", "switch"],
        default=["rank"],
        help=f"rank {SLOW_RANK} takes {SLOWDOWN} times as long (the default); "
        f"links through leaf{SLOW_SWITCH} take {SWITCH_SLOWDOWN} times as long",
    )
    arguments = parser.parse_args()
    faults = arguments.faults
    ranks, report = NODE * arguments.nodes, json.loads(arguments.report.read_text())
    if ranks <= SLOW_RANK and "rank" in faults:
        parser.error(f"give at least {SLOW_RANK // NODE + 1} nodes")
    random.seed(ranks)
    results = [result for result in report["results"] if "seconds" in result]
    exchanges = [result for result in report["results"] if result["benchmark"] == "p2p"]
    results += [
        with_pairs(result, link, ranks, faults) for result in exchanges for link in LINK_RATES
    ]
    report["run"]["tags"]["synthetic"] = "yes"
    report["ranks"] = [seat(report["ranks"][0], rank) for rank in range(ranks)]
    report["results"] = [on_all(result, ranks, faults) for result in results]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
