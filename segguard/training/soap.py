"""SOAP (Vyas et al., 2024, arXiv 2409.11321): Adam in the eigenbasis of each weight matrix's gradient covariance.

A perturbation lies in directions in which clean images hardly vary. Adam moves slowly along those, since its steps
are dominated by the directions of high variance, where they mostly harm the clean predictions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BETAS = 0.9, 0.99
MAX_PRECONDITIONED_SIDE = 600  # for a larger matrix, the rotations would take a large part of a step
REFRESH_GROWTH, MAX_REFRESH_INTERVAL = 1.5, 50  # the steps at which the bases are recomputed become rarer


def is_preconditioned(parameter: Tensor) -> bool:
    """Return whether `parameter` gets SOAP's update. The others get Adam's."""
    return parameter.dim() > 1 and max(parameter.flatten(1).shape) <= MAX_PRECONDITIONED_SIDE


class _Eigenbasis:
    """The eigenvectors of the row and column covariances of one parameter's gradient, as an outputs×inputs matrix."""

    def __init__(self, parameter: Tensor) -> None:
        sides = parameter.flatten(1).shape
        self._covariances = [parameter.new_zeros(side, side) for side in sides]
        self.left, self.right = (torch.eye(side).to(parameter) for side in sides)

    def accumulate_gradient(self, gradient: Tensor) -> None:
        matrix = gradient.flatten(1)
        for covariance, rows in zip(self._covariances, (matrix, matrix.T), strict=True):
            covariance.addmm_(rows, rows.T, beta=BETAS[1], alpha=1 - BETAS[1])

    def refresh_vectors(self, adam_state: dict[str, Tensor]) -> None:
        """Recompute the eigenvectors, and convert Adam's moments to them."""
        left, right = (torch.linalg.eigh(matrix.double()).eigenvectors.to(matrix) for matrix in self._covariances)
        if adam_state:
            left_change, right_change = self.left.T @ left, self.right.T @ right
            _rotate(adam_state["exp_avg"], left_change, right_change)
            _rotate(adam_state["exp_avg_sq"], left_change.square(), right_change.square())
        self.left, self.right = left, right


def _rotate(values: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Replace the matrix `values` by leftᵀ · values · right, in place."""
    return values.copy_((left.T @ values.flatten(1) @ right).view(values.shape))


class Soap(torch.optim.Adam):
    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, betas=BETAS, fused=True)
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        self._bases = {parameter: _Eigenbasis(parameter) for parameter in parameters if is_preconditioned(parameter)}
        self._step_count, self._next_refresh = 0, 1.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            self._rotate_gradients()
            weights = [parameter.clone() for parameter in self._bases]
            for parameter in self._bases:
                parameter.zero_()  # so that it contains Adam's update alone, in the eigenbasis
            super().step()
            for (parameter, basis), values in zip(self._bases.items(), weights, strict=True):
                _rotate(parameter, basis.left.T, basis.right.T).add_(values)
        return loss

    def _rotate_gradients(self) -> None:
        self._step_count += 1
        if is_refresh_due := self._step_count >= self._next_refresh:
            self._next_refresh = min(REFRESH_GROWTH * self._step_count, self._step_count + MAX_REFRESH_INTERVAL)
        for parameter, basis in self._bases.items():
            if parameter.grad is not None:
                basis.accumulate_gradient(parameter.grad)
                if is_refresh_due:
                    basis.refresh_vectors(self.state[parameter])
                _rotate(parameter.grad, basis.left, basis.right)
