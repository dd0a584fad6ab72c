"""The papers' formulas, written out plainly. Each class steps a list of float64 tensors.

`point()` gives the weights at which to take the next gradient, and `step` takes one (lr, decay) for each tensor.
"""

import math

import torch


class Reference:
    def __init__(self, weights, **options):
        self.w = [weight.detach().double().clone() for weight in weights]
        self.s = [{} for _ in self.w]
        self.t = 0
        vars(self).update(options)

    def point(self):
        return self.w

    def step(self, grads, settings):
        self.t += 1
        self.w = [self.update(*row, *setting) for *row, setting in zip(self.w, grads, self.s, settings, strict=True)]

    def average(self, s, name, value, beta):
        s[name] = beta * s.get(name, 0) + (1 - beta) * value
        return s[name]

    def adam(self, g, s, betas=(0.9, 0.999), eps=1e-8):
        m = self.average(s, "m", g, betas[0]) / (1 - betas[0] ** self.t)
        v = self.average(s, "v", g * g, betas[1]) / (1 - betas[1] ** self.t)
        return m / (v.sqrt() + eps)


class AdamW(Reference):
    def update(self, w, g, s, lr, decay):
        return w * (1 - lr * decay) - lr * self.adam(g, s)


class MomentumSAM(AdamW):
    """With two copies of the weights."""

    base, warmup = "adamw", 0

    def point(self):
        if self.t < max(self.warmup, 1):
            return self.w
        length = math.sqrt(sum(s["m"].square().sum() for s in self.s))
        return [w - self.rho * s["m"] / (length + 1e-12) for w, s in zip(self.w, self.s, strict=True)]

    def step(self, grads, settings):
        if self.base == "sgd":
            grads = [g + decay * w for g, w, (_, decay) in zip(grads, self.point(), settings, strict=True)]
        super().step(grads, settings)

    def update(self, w, g, s, lr, decay):
        if self.base == "adamw":
            return super().update(w, g, s, lr, decay)
        s["m"] = 0.9 * s.get("m", 0) + g
        return w - lr * s["m"]


class Exploring(AdamW):
    """With the paper's two buffers."""

    alpha, beta = -5.0, 0.99

    def adapted(self, g, s):
        a = self.average(s, "a", g - s.get("previous", 0), self.beta)
        s["previous"] = g
        return g + self.alpha * a

    def update(self, w, g, s, lr, decay):
        return super().update(w, self.adapted(g, s), s, lr, decay)


class Alto(Exploring):
    def update(self, w, g, s, lr, decay):
        r = self.adam(self.adapted(g, s), s, (0.9, 0.99), 1e-6) + decay * w
        if not s.setdefault("relative", w.ndim > 1 and bool(w.any())):
            return w - lr * r
        phi = w.norm() + 1e-10
        return w - lr * r * phi / (r.norm() + 1e-6 * phi)


class GaLore(Reference):
    inner, residual, moments, scale, beta1 = "adam", False, "keep", 0.25, 0.9

    def direction(self, r, s, lr, inner):
        """N, and the step size."""
        if inner == "adafactor":
            decay = 1 - self.t**-0.8
            x = self.average(s, "x", (r * r + 1e-30).mean(1), decay)
            y = self.average(s, "y", (r * r + 1e-30).mean(0), decay)
            n = r / torch.outer(x / x.mean(), y).sqrt()
            return self.average(s, "m", lr * n / max(1, n.square().mean().sqrt()), self.beta1) / lr, lr
        m = self.average(s, "m", r, self.beta1)
        v = self.average(s, "v", (r * r).mean(1, keepdim=True) if inner == "adam_mini" else r * r, 0.999)
        return m / (v.sqrt() + 1e-6), lr * math.sqrt(1 - 0.999**self.t) / (1 - self.beta1**self.t)

    def update(self, w, g, s, lr, decay):
        if w.ndim == 3:
            return torch.stack([self.update(w[i], g[i], s.setdefault(i, {}), lr, decay) for i in range(len(w))])
        if w.ndim == 1:
            n, size = self.direction(g, s, lr, "adam")
            return (w - size * n) * (1 - lr * decay)
        flip = w.shape[0] >= w.shape[1]
        if (self.t - 1) % self.update_interval == 0:
            left, _, right = torch.linalg.svd(g, full_matrices=False)
            new = (right.T if flip else left)[:, : self.rank]
            if self.moments == "transport" and "p" in s:
                s["m"] = new.T @ s["p"] @ s["m"]
            s["p"] = new
        g, p = g.T if flip else g, s["p"]
        r = p.T @ g
        n, size = self.direction(r, s, lr, self.inner)
        step = self.scale * p @ n
        if self.residual:
            c = (g - self.scale * p @ r) * n.norm(dim=0) / (r.norm(dim=0) + 1e-8)
            if s.get("norm") and c.norm() > 1.01 * s["norm"]:
                c = c * 1.01 * s["norm"] / c.norm()
            s["norm"], step = c.norm(), step + c
        return (w - size * (step.T if flip else step)) * (1 - lr * decay)


class Orthogonalized(GaLore):
    """SARA's default rule, in the top subspace. Newton-Schulz is applied to the singular values themselves."""

    def update(self, w, g, s, lr, decay):
        if w.ndim != 2:
            return super().update(w, g, s, lr, decay)
        flip = w.shape[0] >= w.shape[1]
        g = g.T if flip else g
        if (self.t - 1) % self.update_interval == 0:
            top = torch.linalg.svd(g).U[:, : self.rank]
            s["projector"] = top @ top.T
        inside = s["projector"] @ g
        s["m"] = s["projector"] @ self.average(s, "m", inside, 0.9)
        left, values, right = torch.linalg.svd(0.9 * s["m"] + 0.1 * inside, full_matrices=False)
        x = values / values.norm()
        for _ in range(5):
            x = 3.4445 * x - 4.775 * x**3 + 2.0315 * x**5
        u = (left * x) @ right + 2 * math.sqrt(len(g) - self.rank) * (g - inside) / g.norm()
        u = u / u.norm(dim=1, keepdim=True)
        u = u / u.square().mean(0).sqrt()
        return (w - lr * (u.T if flip else u)) * (1 - lr * decay)


class Sketched(Reference):
    """One worker. `matrix(round, half)` gives the dense sketching matrix of a round."""

    local_steps, local_lr, split, amsgrad = 1, 1.0, False, False
    local, taken = None, 0

    def point(self):
        return self.local or self.w

    def step(self, grads, settings):
        self.local = [w - self.local_lr * g for w, g in zip(self.point(), grads, strict=True)]
        self.taken += 1
        if self.taken % self.local_steps:
            return
        delta = torch.cat([(w - local).flatten() for w, local in zip(self.w, self.local, strict=True)])
        first, second = (self.matrix(self.t, half) for half in (0, int(self.split)))
        y, square = first.T @ first @ delta, (second.T @ second @ delta) ** 2
        if self.split:  # floored by the mean squared sketch of each element's block
            in_block = (second != 0).double()
            square = torch.maximum(square, in_block.T @ (second @ delta) ** 2 / in_block.sum(0))
        parts = zip(*(vector.split([w.numel() for w in self.w]) for vector in (y, square)), strict=True)
        self.local = None
        super().step(list(parts), settings)

    def update(self, w, g, s, lr, decay):
        m, v = self.average(s, "m", g[0], 0.9), self.average(s, "v", g[1], 0.999)
        if self.amsgrad:
            v = s["peak"] = torch.maximum(s.get("peak", v), v)
        direction = m / (1 - 0.9**self.t) / ((v / (1 - 0.999**self.t)).sqrt() + 1e-8)
        return w * (1 - lr * decay) - lr * direction.view(w.shape)
