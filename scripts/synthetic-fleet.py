#!/usr/bin/env python3
"""Prints a made-up report of many ranks, grown from a real one of one GPU, to try the readers on.

Nodes have four ranks, every time has 1% of noise, and rank 42 is 30% slow.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

NODE, NOISE, SLOW_RANK, SLOWDOWN = 4, 0.01, 42, 1.3
LINK_RATES = {"intra-node": 130e9, "inter-node": 24e9}
LATENCY = 2e-6


def seat(real: dict[str, Any], rank: int) -> dict[str, Any]:
    node, local = divmod(rank, NODE)
    device = real["device"] | {"uuid": f"GPU-{rank:032x}", "pci": f"00{local}9:01:00.0"}
    place = {"rank": rank, "host": f"nid{node:06}", "local_rank": local, "numa": [local]}
    cores = {"cpus": f"{72 * local}-{72 * local + 71}", "host_cores": 288, "visible_gpus": NODE}
    return real | place | cores | {"device": device}


def near_pairs(link: str, ranks: int) -> list[tuple[int, int]]:
    if link == "inter-node":
        return [(rank, (rank + NODE) % ranks) for rank in range(ranks)]
    nodes = (range(first, first + NODE) for first in range(0, ranks, NODE))
    return [pair for node in nodes for pair in itertools.combinations(node, 2)]


def with_pairs(skipped: dict[str, Any], link: str, ranks: int) -> dict[str, Any]:
    params = skipped["params"] | {"link": link}
    seconds = LATENCY + params["bytes"] / LINK_RATES[link]
    pairs = [
        {"ranks": pair, "link": link, "seconds": seconds * random.gauss(1, NOISE)}
        for pair in near_pairs(link, ranks)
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


def on_all(result: dict[str, Any], ranks: int) -> dict[str, Any]:
    median = result["seconds"]["median"]
    times = [median * random.gauss(1, NOISE) for _ in range(ranks)]
    times[SLOW_RANK] *= SLOWDOWN
    per_rank = {"seconds": times, "telemetry": result["per_rank"].get("telemetry", []) * ranks}
    return result | {"members": f"0-{ranks - 1}", "per_rank": per_rank}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("nodes", type=int)
    arguments = parser.parse_args()
    ranks, report = NODE * arguments.nodes, json.loads(arguments.report.read_text())
    if ranks <= SLOW_RANK:
        parser.error(f"give at least {SLOW_RANK // NODE + 1} nodes")
    random.seed(ranks)
    results = [result for result in report["results"] if "seconds" in result]
    exchanges = [result for result in report["results"] if result["benchmark"] == "p2p"]
    results += [with_pairs(result, link, ranks) for result in exchanges for link in LINK_RATES]
    report["run"]["tags"]["synthetic"] = "yes"
    report["ranks"] = [seat(report["ranks"][0], rank) for rank in range(ranks)]
    report["results"] = [on_all(result, ranks) for result in results]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
