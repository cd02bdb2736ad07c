"""Whether a loss sets the rows of a batch against one another, as a pairwise or a listwise one does."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .graph import Edge

_LEAST_COUPLING = 0.02  # above what rounding gives in bf16


def couples_rows(loss: Tensor, outputs: list[Edge], by_row: Callable[[Tensor], Tensor]) -> bool:
    """Whether moving half of the rows' outputs would turn the other half's gradients: a Hessian-vector product.

    `by_row` gives a gradient the shape (copies, rows, values).
    """
    edges = [GradientEdge(*edge) for edge in outputs]

    def derivative(value: Tensor) -> Tensor:
        parts = torch.autograd.grad(value, edges, create_graph=True)
        return torch.cat([by_row(part).transpose(0, 1).flatten(1).float() for part in parts], 1)

    try:
        gradient = derivative(loss)
        half = len(gradient) // 2
        direction = torch.randn(gradient[:half].shape, generator=torch.Generator().manual_seed(0))
        response = derivative((gradient[:half] * direction.to(gradient.device)).sum()).detach()
    except RuntimeError:  # The loss has no second derivative.
        return False
    rest, turn = gradient[half:].detach().flatten(), response[half:].flatten()
    # A function of the batch's mean, such as its root, only rescales the gradients.
    turn = turn - rest * (rest * turn).sum() / rest.square().sum()
    return bool(turn.norm() > _LEAST_COUPLING * response.norm())
