"""Reading the autograd graph: where the logits come from, and what else the loss depends on."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

Edge = tuple[Node, int]

# These change only the type or the shape, and keep the rows in order.
_COPIES = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze")
_ARITHMETIC = re.compile(
    rf"torch::autograd::AccumulateGrad|({'|'.join(_COPIES)}|Add|Sub|Mul|Div|Neg|Pow|Abs|Sqrt|Exp|Log|Sum|Mean|Stack|Cat"
    "|Select|Expand|Clamp|Norm|LinalgVectorNorm|_DDPSink)Backward"
)
_MEAN = 1  # torch's code for reduction="mean"


def origin(logits: Tensor) -> Edge:
    """Where the logits were computed. Under mixed precision a model returns a copy, which its own loss never used."""
    node: Any = logits.grad_fn
    output = logits.output_nr
    while node.name().startswith(_COPIES) and node.next_functions[0][0] is not None:
        node, output = node.next_functions[0]
    return node, output


def end_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr  # type: ignore[return-value]


def flows_through(start: Edge, edge: Edge) -> bool:
    """Whether the gradient from `start` passes `edge`. It does not where torch.compile has fused the two."""
    return any(found == edge for _, found in _walk(start, {edge}))


def nearest_module(called: Mapping[str, nn.Module], edge: Edge) -> str | None:
    """Which of the `called` modules has the last trainable parameter before `edge`: the head, as a rule."""
    # A language model's head may share its weight with the embedding, which is where the network starts.
    owners = {
        id(parameter): name
        for name, module in called.items()
        for parameter in module.parameters(recurse=False)
        if not isinstance(module, nn.Embedding)
    }
    leaves = (id(getattr(node, "variable", None)) for _, (node, _) in _walk(edge, ()))
    return next((owners[leaf] for leaf in leaves if leaf in owners), None)


class LossGraph(NamedTuple):
    reached: list[Edge]
    """The model's outputs that the loss uses."""
    formula: list[str]
    """The operations between them and the loss, apart from arithmetic. It differs if a term is missing."""
    hidden: bool
    """Some term reaches the network without passing one of those outputs."""
    class_weights: list[Tensor]
    """Of each cross-entropy that divides by the sum of its batch's weights."""

    @property
    def has_products(self) -> bool:
        """Whether the loss takes products of rows with one another, as for in-batch negatives."""
        return any(name.startswith(("Mm", "Bmm", "Addmm", "Mv", "Cdist", "EuclideanDist")) for name in self.formula)

    @property
    def built_in(self) -> bool:
        """Whether torch itself differentiates every operation, so that an extra backward pass has no side effect."""
        return all(name[-1].isdigit() for name in self.formula)


def trace(loss: Tensor, outputs: Collection[Edge]) -> LossGraph:
    """Follow `loss` back to the model's `outputs`."""
    users: dict[Any, list[Any]] = defaultdict(list)
    reached: dict[Edge, None] = {}
    pending = []
    for user, edge in _walk(end_of(loss), outputs):
        if edge in outputs:
            reached[edge] = None
            pending.append(user)
        else:
            users[edge[0]].append(user)
    between = []
    while pending:
        if (node := pending.pop()) in users:
            between.append(node)
            pending += users.pop(node)
    # What is left leads to parameters. Arithmetic alone is a penalty on the weights, or a temperature: it has no rows.
    hidden = any(not _ARITHMETIC.match(node.name()) for node in users)
    formula = sorted(name for node in between if not _ARITHMETIC.match(name := node.name()))
    means = [node for node in between if node.name() == "NllLossBackward0" and node._saved_reduction == _MEAN]
    return LossGraph(list(reached), formula, hidden, [w for node in means if (w := node._saved_weight) is not None])


def _walk(start: tuple[Any, int], stops: Collection[Edge]) -> Iterator[tuple[Any, Edge]]:
    """Each edge behind `start`, with the node that uses it. Breadth first: what matters is near the loss."""
    pending, visited = deque([(None, start)]), set()
    while pending:
        user, edge = pending.popleft()
        if (node := edge[0]) is not None:
            yield user, edge
            if node.name() == "_DDPSinkBackward":
                # DDP passes all of a model's outputs through this one node, each straight across.
                pending.extend((node, following) for following in node.next_functions[edge[1] : edge[1] + 1])
            elif edge not in stops and node not in visited:
                visited.add(node)
                pending.extend((node, following) for following in node.next_functions)
