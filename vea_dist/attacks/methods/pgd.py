"""Projected gradient descent (PGD; Madry et al., 2018), for a white-box bound."""

import math

import torch
from torch import Tensor

from vea_dist.attacks.constraints import IMAGE_DIMS, normalize_by_mean_abs
from vea_dist.attacks.ensemble import Ensemble
from vea_dist.attacks.method import Method, ProgressCallback
from vea_dist.options.methods import PgdOptions


class Pgd(Method):
    """PGD with random restarts, a cosine step schedule and a margin loss.

    It returns each image's best iterate. Restarts alternate between the margin to the runner-up
    class (Carlini and Wagner, 2017) and its smooth form, the log-odds. Neither
    saturates, and both work from two classes up.
    """

    options_class = PgdOptions
    options: PgdOptions

    # The gradient of a randomised model is a mean over this many passes (Athalye et al., 2018).
    sample_count = 8
    success_margin = 0.01  # in logits; above the rounding error of a rewritten copy

    def __init__(self) -> None:
        self.restart = 0
        self.is_randomized = any(surrogate.is_randomized for surrogate in self.ensemble.surrogates)
        self.best_images = self.clean.clone()
        self.best_margins = self.clean.new_full((len(self.clean),), -math.inf)
        self.has_gradient = torch.zeros_like(self.best_margins, dtype=torch.bool)
        self.margin_history: list[Tensor] = []  # `best_margins` after each evaluation

    @property
    def step_size(self) -> float:
        decay = (1 + math.cos(math.pi * self.ensemble.step / self.steps)) / 2
        return self.constraint.epsilon * decay

    @property
    def momentum(self) -> float:
        return 0.5

    @property
    def is_finished(self) -> bool:
        return len(self._get_active_rows()) == 0

    def create_start(self) -> Tensor:
        noise = self.ensemble.sample_uniform(self.clean, "start", self.restart)
        return self.constraint.project(self.clean + self.constraint.epsilon * noise, self.clean)

    def run(self, on_progress: ProgressCallback) -> Tensor:
        """Return the best iterates. An image that never had a gradient is returned unchanged."""
        is_improving = torch.zeros_like(self.has_gradient)
        for restart in range(self.options.restarts):
            self.restart, self.margin_history = restart, []
            last = super().run(lambda count: on_progress(count / self.options.restarts))
            if not self.is_finished:
                self._evaluate(last.detach())
                # Not converged if repeating the last quarter's gain would make the margin positive.
                earlier = self.margin_history[-1 - math.ceil(self.steps / 4)]
                is_improving |= 2 * self.best_margins - earlier > 0
        is_fooled = self.best_margins > 0
        self.ensemble.stats.unconverged_count += int((is_improving & ~is_fooled).sum())
        is_attacked = is_fooled | self.has_gradient
        return self.best_images.where(is_attacked[:, None, None, None], self.clean)

    def compute_direction(self, images: Tensor) -> Tensor:
        gradient = self._evaluate(images)
        self.has_gradient |= gradient.any(IMAGE_DIMS)
        return gradient

    def _get_active_rows(self) -> Tensor:
        # For a randomised model, further steps raise the probability of success.
        stops_early = self.options.early_stop and not self.is_randomized
        threshold = self.success_margin if stops_early else math.inf
        return (self.best_margins <= threshold).nonzero().flatten()

    def _evaluate(self, images: Tensor) -> Tensor:
        """Update the best iterates, and return the gradient if `images` requires one."""
        rows, gradients = self._get_active_rows(), torch.zeros_like(images)
        inputs = self.constraint.round_as_stored(images.detach()[rows], self.clean[rows])
        margins, gradients[rows] = self._compute_margins(
            self.ensemble.select_rows(rows), inputs.requires_grad_(images.requires_grad)
        )
        is_better = margins > self.best_margins[rows]
        self.best_margins[rows[is_better]] = margins[is_better]
        self.best_images[rows[is_better]] = inputs.detach()[is_better]
        self.margin_history.append(self.best_margins.clone())
        return gradients

    def _compute_margins(self, ensemble: Ensemble, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the smallest margin over the surrogates, (B,), and the sum of their gradients."""
        criterion, margins, total = ensemble.criterion, [], torch.zeros_like(images)
        for index, surrogate in enumerate(ensemble.surrogates):
            samples, gradient = [], torch.zeros_like(images)
            for _ in range(self.sample_count if surrogate.is_randomized else 1):
                logits = ensemble.forward(index, images)
                margin = criterion.compute_margin(logits)
                smooth_margin = criterion.sign * criterion.compute_log_odds(logits)
                if images.requires_grad:
                    objective = margin if self.restart % 2 else smooth_margin
                    (sample,) = torch.autograd.grad(objective.sum(), images)
                    # Before the normalisation, which would spread one NaN over the whole image.
                    gradient += sample.nan_to_num(0, 0, 0)
                samples.append(margin.detach())
            margins.append(torch.stack(samples).mean(0))
            total += normalize_by_mean_abs(gradient)
        return torch.stack(margins).amin(0), total
