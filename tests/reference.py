"""Muon and AdamW on whole float64 matrices, in numpy. It shares no code with the package.

The polynomials are applied to the singular values, not by matrix products.
"""

import numpy as np
import torch

JORDAN = (3.4445, -4.7750, 2.0315)
DEFAULTS = {
    "lr": 1e-3,
    "weight_decay": 0.1,
    "momentum": 0.95,
    "nesterov": True,
    "betas": (0.9, 0.95),
    "eps": 1e-8,
    "adjust_lr_fn": "match_rms_adamw",
    "ns_coefficients": JORDAN,
    "ns_steps": 5,
    "split": 1,
    "stacked": False,
    "transposed": False,
}


def newton_schulz(matrix, coefficients, steps):
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    s = s / (np.linalg.norm(s) or 1.0)
    for _ in range(steps):
        s = sum(c * s ** (2 * k + 1) for k, c in enumerate(coefficients))
    return (u * s) @ vt


def scaled_update(direction, o):
    if o["stacked"]:
        return np.stack([scaled_update(d, {**o, "stacked": False}) for d in direction])
    axis = int(o["transposed"])
    cuts = o["split"] if isinstance(o["split"], int) else np.cumsum(o["split"])[:-1]
    blocks = []
    for block in np.split(direction, cuts, axis):
        matrix = block.reshape(len(block), -1)
        outputs, inputs = matrix.shape[::-1] if axis else matrix.shape
        scale = {
            "match_rms_adamw": 0.2 * max(outputs, inputs) ** 0.5,
            "original": max(1, outputs / inputs) ** 0.5,
            "spectral": (outputs / inputs) ** 0.5,
            "none": 1,
        }[o["adjust_lr_fn"]]
        update = newton_schulz(matrix, o["ns_coefficients"], o["ns_steps"])
        blocks.append(scale * update.reshape(block.shape))
    return np.concatenate(blocks, axis)


class Reference:
    def __init__(self, weights, keys, max_grad_norm=None, **options):
        """`weights` and `keys` (a group's, with `use_muon`) are by parameter name."""
        self.w = {name: w.detach().cpu().double().numpy().copy() for name, w in weights.items()}
        self.start = {name: w.copy() for name, w in self.w.items()}
        self.options = {name: {**DEFAULTS, **options, **keys[name]} for name in weights}
        self.m, self.v, self.t = (dict.fromkeys(weights, 0) for _ in range(3))
        self.max_grad_norm = max_grad_norm

    def step(self, grads):
        grads = {name: g.detach().cpu().double().numpy() for name, g in grads.items()}
        self.norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        clip = min(1, self.max_grad_norm / (self.norm + 1e-6)) if self.max_grad_norm else 1
        for name, g in grads.items():
            o, g = self.options[name], g * clip
            if o["use_muon"]:
                mu = o["momentum"]
                m = self.m[name] = mu * self.m[name] + (1 - mu) * g
                update = scaled_update(mu * m + (1 - mu) * g if o["nesterov"] else m, o)
            else:
                (b1, b2), t = o["betas"], self.t[name] + 1
                m = self.m[name] = b1 * self.m[name] + (1 - b1) * g
                v = self.v[name] = b2 * self.v[name] + (1 - b2) * g * g
                update = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + o["eps"])
                self.t[name] = t
            self.w[name] = self.w[name] * (1 - o["lr"] * o["weight_decay"]) - o["lr"] * update

    def assert_matches(self, weights, tolerance=1e-4):
        """Each weight is right to `tolerance` of how far it has moved."""
        assert weights.keys() == self.w.keys()
        for name, weight in weights.items():
            error = np.linalg.norm(weight.detach().cpu().double().numpy() - self.w[name])
            change = np.linalg.norm(self.w[name] - self.start[name])
            assert error <= tolerance * change, f"{name} is off by {error:.2g} of {change:.2g}"


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
