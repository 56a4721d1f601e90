"""Operations whose backward pass is given as a function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TensorFunction = Callable[[Tensor], Tensor]


class CustomBackward(torch.autograd.Function):
    """Computes `forward(x)`, with the input gradient `backward(gradient)`. Saves no activation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: TensorFunction, backward: TensorFunction) -> Tensor:
        ctx.compute_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.compute_gradient(gradient), None, None


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Return `x` unchanged, and multiply its gradient by `factor` in the backward pass."""
    if factor == 1:
        return x
    return CustomBackward.apply(x, lambda x: x.view_as(x), lambda gradient: gradient * factor)
