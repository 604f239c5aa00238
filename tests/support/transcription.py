"""The rules as their definitions state them, in fp64, sharing nothing with the library."""

import math

import torch


def _as_matrices(shape):
    """`None` if it is not factored."""
    choices = [shape, (shape[0], math.prod(shape[1:]))] if len(shape) > 1 and math.prod(shape) >= 4096 else []
    return next((each for each in choices if each[-2] >= 16 and each[-1] >= 64), None)


def _without_outliers(squares):
    for matrix in squares.view(-1, *squares.shape[-2:]):
        for patch in (patch for rows in matrix.split(8) for patch in rows.split(256, 1)):
            fourth = patch.flatten().topk(4).values[-1]
            patch[patch > 256 * fourth] = fourth
    return squares


def _clamp(values, bound):
    return values.clamp(-bound, bound)


class Transcription:
    def __init__(self, params, group, max_grad_norm=None):
        self.weights = [param.detach().double().clone() for param in params]
        self.moments = [[torch.zeros_like(each) for _ in range(3)] for each in self.weights]
        self.group, self.max_grad_norm, self.steps = group, max_grad_norm, 0

    def step(self, grads):
        self.steps += 1
        grads = [grad.double() for grad in grads]
        scale = -1.0 if self.group["maximize"] else 1.0
        if self.max_grad_norm:
            scale *= min(1.0, self.max_grad_norm / (math.hypot(*(grad.norm() for grad in grads)) + 1e-6))
        for index, grad in enumerate(grads):
            self.weights[index] = self._update(self.weights[index], grad * scale, self.moments[index])

    def _update(self, p, g, moments):
        group = self.group
        lr, (beta1, beta2), eps, decay = group["lr"], group["betas"], group.get("eps"), group["weight_decay"]
        if group["rule"] == "lion":
            update = torch.sign(beta1 * moments[0] + (1 - beta1) * g)
            moments[0] = beta2 * moments[0] + (1 - beta2) * g
            return p - lr * (update + decay * p)
        if group["rule"] == "muon" and p.ndim > 1:
            moments[0] = 0.95 * moments[0] + 0.05 * g
            x = (0.95 * moments[0] + 0.05 * g).flatten(1)
            left, values, right = torch.linalg.svd(x / x.norm(), full_matrices=False)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            return p - lr * (0.2 * math.sqrt(max(x.shape)) * (left * values @ right).view_as(p) + decay * p)
        if not group["decoupled_weight_decay"]:
            g, decay = g + decay * p, 0
        shape = group["rule"] == "adam_factored" and _as_matrices(g.shape)
        squares = _without_outliers((g * g).view(shape)).view_as(g) if shape else g * g
        m = beta1 * moments[0] + (1 - beta1) * g
        v = moments[1] = beta2 * moments[1] + (1 - beta2) * squares
        if shape:
            whole = v.view(shape)
            v = (whole.sum(-1, True) * whole.sum(-2, True) / whole.sum((-1, -2), True)).view_as(v)
            m = beta1 * moments[0] + (1 - beta1) * _clamp(g, (v / (1 - beta2)).sqrt())
            if beta1**2 < beta2:
                m = _clamp(m, (1 - beta1) * (v / (1 - beta2) / (1 - beta1**2 / beta2)).sqrt())
        moments[0] = m
        if group["amsgrad"]:
            v = moments[2] = torch.maximum(moments[2], v)
        first, second = (1 - beta1**self.steps, 1 - beta2**self.steps) if group["bias_correction"] else (1, 1)
        if group["rule"] != "rms_scaled":
            return p * (1 - lr * decay) - lr * (m / first) / ((v / second).sqrt() + eps)
        size = lr * max(1e-3, p[p.isfinite()].square().mean().sqrt().item()) * math.sqrt(second) / first
        return (p - size * m / (v.sqrt() + eps)) * (1 - lr * decay)
