"""Asks `tpbench plan` about a job on a machine that is described by its rates alone."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import ask, template


@dataclass(frozen=True)
class Machine:
    name: str
    sms: int
    memory_gib: float
    # Sustained FLOP/s of a large GEMM, in each type.
    gemms: dict[str, float]
    memory_bytes_per_second: float
    flags: tuple[str, ...]


A100 = Machine(
    name="A100",
    sms=108,
    memory_gib=80,
    gemms={"bf16": 264e12},
    memory_bytes_per_second=1.75e12,
    flags=(
        "--ranks-per-node=8",
        "--intra-node-topology=switch",
        "--intra-node-bandwidth=230G",
        "--inter-node-bandwidth=12.5G",
    ),
)
# The GEMMs of the next two are an H200's, which has the same SMs and power limit.
GH200 = Machine(
    name="GH200",
    sms=132,
    memory_gib=95,
    gemms={"tf32": 342e12},
    memory_bytes_per_second=3.7e12,
    flags=(
        "--ranks-per-node=4",
        "--intra-node-topology=mesh",
        "--intra-node-bandwidth=345G",
        "--inter-node-bandwidth=25G",
    ),
)
H100 = Machine(
    name="H100",
    sms=132,
    memory_gib=79.2,
    gemms={"bf16": 697e12, "fp8": 1228e12},
    memory_bytes_per_second=3.05e12,
    flags=(
        "--ranks-per-node=8",
        "--intra-node-topology=switch",
        "--intra-node-bandwidth=370G",
        "--inter-node-bandwidth=50G",
    ),
)


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    is_gated: bool
    vocabulary: int
    is_tied: bool

    @staticmethod
    def gpt(layers: int, hidden: int, heads: int) -> "Model":
        return Model(layers, hidden, heads, heads, 4 * hidden, False, 50304, True)

    def config(self, seq_len: int) -> dict[str, Any]:
        """GPT-2 has no grouped KV heads, so the nearest family that has stands in."""
        ungated = "gpt2" if self.kv_heads == self.heads else "nemotron"
        return {
            "model_type": "llama" if self.is_gated else ungated,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.ffn,
            "n_inner": self.ffn,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": seq_len,
        }


@dataclass(frozen=True)
class Job:
    model: Model
    seq_len: int
    gpus: int
    global_batch: int


def report_of(machine: Machine) -> dict[str, Any]:
    """One GPU, with its sustained GEMMs and STREAM's triad."""
    report = template()
    report["ranks"][0]["device"] |= {
        "name": machine.name,
        "multiprocessors": machine.sms,
        "memory_bytes": int(machine.memory_gib * 2**30),
        "peak_flops_per_second": {},
        "peak_bytes_per_second": None,
    }

    def at_rate(prefix: str, metric: str, rate: float) -> dict[str, Any]:
        result: dict[str, Any] = next(r for r in report["results"] if r["case"].startswith(prefix))
        return result | {"metrics": {metric: rate}}

    results = [at_rate("stream/cuda/triad", "bytes_per_second", machine.memory_bytes_per_second)]
    for dtype, rate in machine.gemms.items():
        gemm = at_rate("gemm/cuda/best/bf16/nt/8192x8192x8192/sustained", "flops_per_second", rate)
        params = gemm["params"] | {"dtype": dtype}
        results.append(gemm | {"case": gemm["case"].replace("bf16", dtype), "params": params})
    return report | {"results": results}


def plan(binary: Path, machine: Machine, job: Job, flags: Iterable[str]) -> list[dict[str, Any]]:
    """The layouts, fastest first, even if none of them fits."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(job.model.config(job.seq_len)))
        Path(folder, "report.json").write_text(json.dumps(report_of(machine)))
        asked = ["plan", f"{folder}/report.json", f"--model={folder}", f"--seq-len={job.seq_len}"]
        asked += [f"--gpus={job.gpus}", f"--global-batch={job.global_batch}"]
        layouts: list[dict[str, Any]] = ask(binary, [*asked, *machine.flags, *flags])["layouts"]
    return layouts
