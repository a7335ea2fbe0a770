"""Reads blocks' inputs and results as JSON, and fails unless PyTorch's autograd gives the same in fp64.

In fp8, the operands of the linear layers are rounded as in torchao's tensorwise recipe.
"""

import importlib
import json
import sys
from typing import Any

torch = importlib.import_module("torch")
functional = torch.nn.functional
EPSILON, THETA = 1e-5, 500_000.0
LEAVES = ["X", "G1", "B1", "Wq", "Wk", "Wv", "Wo", "G2", "B2", "Wgate", "Wup", "Wdown"]


def cast(x: Any, dtype: Any) -> Any:
    scale = (torch.finfo(dtype).max / x.abs().max()).float()
    return (x.float() * scale).to(dtype).double() / scale


def replaced(x: Any, values: Any) -> Any:
    """The gradient passes to `x` unchanged."""
    return x + (values - x.detach())


class Block:
    def __init__(self, problem: Any) -> None:
        self.problem = problem
        tensors = problem["tensors"].items()
        self.given = {name: torch.tensor(rows, dtype=torch.float64) for name, rows in tensors}
        self.leaves = {
            name: self.given[name].clone().requires_grad_() for name in LEAVES if name in self.given
        }
        self.errors: dict[str, float] = {}

    def compare(self, names: str, expected: Any) -> Any:
        """Returns the given tensors of these names, side by side."""
        given = torch.cat([self.given[name] for name in names.split() if name in self.given], dim=1)
        self.errors[names] = float((given.flatten() - expected.flatten()).norm() / expected.norm())
        return given

    def linear(self, x: Any, x_name: str, weight_names: str, gradient_names: str) -> Any:
        """One GEMM for all the named weights, which share their scales. Gives a result for each."""
        parts = [self.leaves[name] for name in weight_names.split() if name in self.leaves]
        weights = torch.cat(parts)
        if self.problem["dtype"] != "fp8":
            return functional.linear(x, weights).split([len(part) for part in parts], dim=1)
        # The least difference tips some casts the other way, and each of those tips more in the
        # next. So what is cast is the given tensor, once that has been compared with PyTorch's.
        x = replaced(x, cast(self.compare(x_name, x.detach()), torch.float8_e4m3fn))
        y = functional.linear(x, replaced(weights, cast(weights.detach(), torch.float8_e4m3fn)))
        y.register_hook(lambda dy: cast(self.compare(gradient_names, dy), torch.float8_e5m2))
        return y.split([len(part) for part in parts], dim=1)

    def norm(self, x: Any, number: int) -> Any:
        gain, bias = self.leaves[f"G{number}"][0], self.leaves.get(f"B{number}")
        if bias is None:
            return functional.rms_norm(x, gain.shape, gain, EPSILON)
        return functional.layer_norm(x, gain.shape, gain, bias[0], EPSILON)

    def heads(self, x: Any, rope: bool) -> Any:
        """As [sequence, head, token, column]. RoPE multiplies complex pairs, as in Meta's Llama."""
        seq_len, head_dim = self.problem["seq_len"], self.problem["head_dim"]
        values = x.contiguous().unflatten(0, (-1, seq_len)).unflatten(2, (-1, head_dim))
        values = values.transpose(1, 2)
        if not rope:
            return values
        frequencies = (THETA ** (-torch.arange(0, head_dim, 2).double() / head_dim)).float()
        turns = torch.exp(1j * torch.outer(torch.arange(seq_len).double(), frequencies.double()))
        pairs = torch.view_as_complex(values.unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(3)

    def forward(self, x: Any) -> Any:
        rope = self.problem["rope"]
        q, k, v = self.linear(self.norm(x, 1), "N1", "Wq Wk Wv", "dQ dK dV")
        q, k, v = self.heads(q, rope), self.heads(k, rope), self.heads(v, False)
        o = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        r = x + self.linear(o.transpose(1, 2).reshape(len(x), -1), "O", "Wo", "dR")[0]
        z, *up = self.linear(self.norm(r, 2), "N2", "Wgate Wup", "dZ dZup")
        h = functional.silu(z) * up[0] if up else functional.gelu(z, approximate="tanh")
        return r + self.linear(h, "H", "Wdown", "dY")[0]

    def is_right(self) -> bool:
        y = self.forward(self.leaves["X"])
        y.backward(self.given["dY"])
        self.compare("Y", y.detach())
        for name, leaf in self.leaves.items():
            self.compare(f"d{name}", leaf.grad)
        print(", ".join(f"{name} {error:.1e}" for name, error in self.errors.items()))
        return all(error <= self.problem["limit"] for error in self.errors.values())


verdicts = [Block(problem).is_right() for problem in json.load(sys.stdin)]
sys.exit(0 if verdicts and all(verdicts) else 1)
