"""Row weights reach the gradient in one way: autograd scales each row's gradient as it passes the logits.

No value changes, so any loss works, whether the model computes it or the caller does.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

Edge = tuple[Node, int]

# These change only the type or the shape, and keep the rows in order.
_COPIES = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")


def origin(logits: Tensor) -> Edge:
    """Where the logits were computed. Under mixed precision a model returns a copy, which its own loss never used."""
    node: Any = logits.grad_fn
    output = logits.output_nr
    while node.name().startswith(_COPIES) and node.next_functions[0][0] is not None:
        node, output = node.next_functions[0]
    return node, output


def scale_rows(edge: Edge, weigh: Callable[[], Tensor]) -> None:
    """`weigh` gives the weights, when the gradient arrives."""
    node, output = edge

    def scale(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        gradient = gradients[output]
        if gradient is None:
            return gradients
        weights = weigh()
        scaled = (gradient.reshape(len(weights), -1) * weights[:, None]).to(gradient.dtype).view(gradient.shape)
        return (*gradients[:output], scaled, *gradients[output + 1 :])

    node.register_prehook(scale)


def scaled_view(logits: Tensor, weigh: Callable[[], Tensor]) -> Tensor:
    """The same logits; only the gradient that comes through the result is scaled."""
    view = logits.clone()
    scale_rows((view.grad_fn, 0), weigh)  # type: ignore[arg-type]
    return view


def flows_through(loss: Tensor, edge: Edge) -> bool:
    """Whether the gradient of `loss` passes `edge`. It does not where torch.compile has fused the two."""
    # Breadth first: a loss is a few steps from its logits, however deep the network behind them.
    pending: deque[Any] = deque([(loss.grad_fn, loss.output_nr)])
    visited = {None, edge[0]}
    while pending:
        node, output = pending.popleft()
        if node is edge[0] and output == edge[1]:
            return True
        if node not in visited:
            visited.add(node)
            pending.extend(node.next_functions)
    return False
