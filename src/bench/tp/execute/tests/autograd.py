"""Reads a block's inputs and results as JSON, and fails unless PyTorch's autograd gives the same in fp64."""

import importlib
import json
import sys
from typing import Any

torch = importlib.import_module("torch")
functional = torch.nn.functional
EPSILON, THETA = 1e-5, 500_000.0

problem = json.load(sys.stdin)
given = {name: torch.tensor(rows, dtype=torch.float64) for name, rows in problem["tensors"].items()}
NAMES = ["X", "G1", "B1", "Wq", "Wk", "Wv", "Wo", "G2", "B2", "Wgate", "Wup", "Wdown"]
leaves = {name: given[name].requires_grad_() for name in NAMES if name in given}
seq_len, head_dim = problem["seq_len"], problem["head_dim"]


def norm(x: Any, number: int) -> Any:
    gain, bias = leaves[f"G{number}"][0], leaves.get(f"B{number}")
    if bias is None:
        return functional.rms_norm(x, gain.shape, gain, EPSILON)
    return functional.layer_norm(x, gain.shape, gain, bias[0], EPSILON)


def heads(x: Any, weights: str, rope: bool) -> Any:
    """As [sequence, head, token, column]. RoPE multiplies complex pairs, as Meta's Llama does."""
    values = (
        functional.linear(x, leaves[weights])
        .unflatten(0, (-1, seq_len))
        .unflatten(2, (-1, head_dim))
    )
    values = values.transpose(1, 2)
    if not rope:
        return values
    frequencies = (THETA ** (-torch.arange(0, head_dim, 2).double() / head_dim)).float().double()
    turns = torch.exp(1j * torch.outer(torch.arange(seq_len).double(), frequencies))
    return torch.view_as_real(torch.view_as_complex(values.unflatten(3, (-1, 2))) * turns).flatten(
        3
    )


def block(x: Any) -> Any:
    n1, rope = norm(x, 1), problem["rope"]
    q, k, v = heads(n1, "Wq", rope), heads(n1, "Wk", rope), heads(n1, "Wv", False)
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    r = x + functional.linear(attended.transpose(1, 2).reshape(len(x), -1), leaves["Wo"])
    n2 = norm(r, 2)
    z = functional.linear(n2, leaves["Wgate"])
    if "Wup" in leaves:
        h = functional.silu(z) * functional.linear(n2, leaves["Wup"])
    else:
        h = functional.gelu(z, approximate="tanh")
    return r + functional.linear(h, leaves["Wdown"])


y = block(leaves["X"])
y.backward(given["dY"])
expected = {"Y": y.detach()} | {f"d{name}": leaf.grad for name, leaf in leaves.items()}
errors = {
    name: float((given[name].flatten() - want.flatten()).norm() / want.norm())
    for name, want in expected.items()
}
print(" ".join(f"{name} {error:.1e}" for name, error in errors.items()))
sys.exit(0 if all(error <= problem["limit"] for error in errors.values()) else 1)
