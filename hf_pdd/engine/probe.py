"""Watching one batch go through the user's model and loss: its logits, its rows' gradients, and their weights.

Weights reach the gradient in one way: autograd scales each row's gradient as it passes the model's outputs. No value
changes, so any loss works, whether the model computes it or the caller does.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..introspect.graph import Edge, LossGraph, flows_through, origin, trace
from ..introspect.labels import find_labels
from ..introspect.model import infer_task
from ..introspect.outputs import float_tensors, locate, replaced
from ..tasks import Task


@dataclass
class ModelInfo:
    """What the steps so far have shown about the model and its loss."""

    model: nn.Module
    keys: list[str]
    named_task: str | None
    task: Task | None = None
    fused: bool | None = None
    """The model's own loss does not pass through the logits that it returns, as far as autograd shows."""
    loss_gap: Any = 0.0
    """Where fused: how far the model's loss has been from the task's usual one, beyond rounding."""
    nested: dict[tuple[Any, ...], bool] = field(default_factory=dict)
    """For each set of outputs that the loss uses, whether one is computed from another."""


@dataclass
class Pass:
    """One call of the model."""

    logits: Tensor
    key: Any
    target: Tensor | None
    given: list[Tensor]
    others: dict[Any, Tensor]
    """Its other outputs with a value for each row."""
    edges: list[Edge] = field(default_factory=list)
    sure: bool = False
    """It was given one of the batch's own tensors."""


class ForwardHook:
    """Passes calls on to a probe. A model that is copied or pickled in mid-step gets an inert one."""

    def __init__(self, probe: "Probe | None" = None) -> None:
        self.probe = probe

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        return self.probe.on_forward(args, kwargs, output) if self.probe else None


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Elsewhere than on CUDA, a non-blocking copy can outlive its source.
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass
class Probe:
    """However many passes a step makes over its batch, all are weighted and one is scored."""

    info: ModelInfo
    batch: Any
    labels: Tensor
    """As the batch had them, before the step could pop or mix them."""
    own: Tensor
    """As the rows had them, before the collator could mix them."""
    weights: Tensor | None = None
    fading: bool = False
    merged: float = 1.0
    """The weights are divided by this."""
    wants_gradient: bool = False
    """Note the gradient in the backward pass even where there are no weights."""
    passes: list[Pass] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    gradient: Tensor | None = None
    """At the logits, once a backward pass has reached them."""
    norms: Tensor | None = None
    """Of each row's gradient, before its weight."""
    values: dict[str, Tensor] | None = None
    graph: LossGraph | None = None
    handles: list[Any] = field(default_factory=list)

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """A hook sees the logits whichever methods a subclass overrides."""
        self.follow(self.batch)
        # DDP's outputs hide where they came from.
        hooked = model.module if isinstance(model, DistributedDataParallel) else model
        self.handles.append(hooked.register_forward_hook(ForwardHook(self), with_kwargs=True))
        try:
            yield
        finally:
            # The gradient hooks too: they and the graph hold each other.
            for handle in self.handles:
                handle.remove()

    def follow(self, batch: Any) -> None:
        """The loss gets a copy of the batch. Mixup leaves the labels that it trains on in that copy."""
        self.batch = batch
        self.tensors += [v for v in (batch.values() if isinstance(batch, Mapping) else batch) if isinstance(v, Tensor)]

    @property
    def own_passes(self) -> list[Pass]:
        """Those on the batch's rows. Another pass of the same size may be replay, or unlabelled data."""
        return [each for each in self.passes if each.sure] or self.passes[:1]

    def scored(self) -> tuple[Tensor, Tensor, Tensor]:
        """What a task measures: the scored pass's logits, its target, and the rows' own labels."""
        first = self.own_passes[0]
        target = first.target if first.target is not None else find_labels(self.batch, self.info.keys)
        fits = isinstance(target, Tensor) and target.shape[:1] == self.labels.shape[:1]
        target = moved(target if fits else self.labels, first.logits.device)
        # Hard labels that the step swapped in are what the rows were trained on.
        return (
            first.logits.detach(),
            target,
            target if target.shape == self.own.shape else moved(self.own, target.device),
        )

    def measure(self) -> dict[str, Tensor]:
        assert self.info.task is not None
        self.values = self.values or self.info.task.measure(*self.scored())
        return self.values

    def on_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        info, rows = self.info, len(self.labels)
        loss_key, loss, key, logits = locate(output, rows)
        # A pass without gradients (a teacher, pseudo-labels, an evaluation) trains on nothing.
        if logits is None or logits.grad_fn is None:
            return None
        info.task = info.task or infer_task(info.named_task, info.model, logits, self.own)
        target = find_labels(kwargs, info.keys)
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        others = {
            name: value
            for name, value in float_tensors(output).items()
            if name not in (key, loss_key) and value.shape[:1] == (rows,) and value.grad_fn is not None
        }
        this = Pass(logits, key, target if isinstance(target, Tensor) and len(target) == rows else None, given, others)
        this.sure, this.edges = any(value is tensor for value in given for tensor in self.tensors), [origin(logits)]
        self.passes.append(this)
        if self.weights is not None and loss is not None and loss.requires_grad:
            info.fused = not flows_through(loss, this.edges[0]) if info.fused is None else info.fused
            if info.fused:
                return replaced(output, dict(zip((loss_key, key), self._unfused(this, loss, kwargs), strict=True)))
        self._intercept(this, this.edges[0])
        return None

    def on_loss(self, loss: Tensor) -> LossGraph:
        """Find which outputs `loss` uses, and weight those beside the logits too."""
        passes = self.own_passes
        others = {origin(value): (each, name) for each in passes for name, value in each.others.items()}
        edges = {edge for each in passes for edge in each.edges}
        graph = trace(loss, edges | others.keys())
        if used := [(edge, *others[edge]) for edge in others if edge in graph.reached and edge not in edges]:
            names = tuple(name for _, _, name in used)
            if names not in self.info.nested:
                tensors = [passes[0].logits, *(each.others[name] for _, each, name in used)]
                self.info.nested[names] = any(
                    a is not b and flows_through(a, origin(b)) for a in tensors for b in tensors
                )
            # Features that also feed the logits would be weighted twice.
            if self.info.nested[names]:
                graph = graph._replace(hidden=True)
            else:
                for edge, each, _ in used:
                    self._intercept(each, edge)
        self.graph = graph
        return graph

    def add_gradient(self, gradient: Tensor) -> None:
        norms = torch.linalg.vector_norm(gradient.reshape(len(self.labels), -1), dim=1, dtype=torch.float32)
        self.norms = norms if self.norms is None else self.norms.hypot(norms.to(self.norms.device))
        self.gradient = gradient if self.gradient is None else self.gradient

    def difficulty(self) -> Tensor:
        """Each row's gradient norm, as if it were alone in its batch."""
        assert self.info.task is not None
        logits, target, _ = self.scored()
        if self.norms is None:
            return logits.new_full((len(logits),), torch.nan, dtype=torch.float32)
        return self.norms.to(logits.device) * self.info.task.gradient_scale(logits, target)

    def _intercept(self, owner: Pass, edge: Edge, less: int = 0) -> None:
        """When the gradient arrives at `edge`, note its norms, and scale it by the weights minus `less`."""
        if self.weights is None and not self.wants_gradient:
            return
        node, index = edge

        def scale(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if (gradient := gradients[index]) is None:
                return None
            if own := any(each is owner for each in self.own_passes):
                self.add_gradient(gradient)
            if self.weights is None:
                return None
            factors: Any = self._row_weights(gradient.device)[:, None] if own else 1.0
            scaled = gradient.reshape(len(self.labels), -1) * (factors - less if less else factors)
            return (*gradients[:index], scaled.to(gradient.dtype).view(gradient.shape), *gradients[index + 1 :])

        self.handles.append(node.register_prehook(scale))

    def _row_weights(self, device: torch.device) -> Tensor:
        assert self.info.task is not None and self.weights is not None
        weights = moved(self.weights, device)
        if self.fading:
            misses = self.info.task.misses(self.measure()).to(device)
            weights = weights / ((weights - 1) * misses + 1).clamp(min=1e-12)
        return weights if self.merged == 1 else weights / self.merged

    def _unfused(self, this: Pass, loss: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """A loss and logits whose gradients can be weighted. The loss must equal the task's usual one.

        It gains a term of value 0, whose gradient is the one that the weights would have added.
        """
        assert self.info.task is not None
        inner, outer = this.logits.clone(), this.logits.clone()
        this.edges = [(inner.grad_fn, 0), (outer.grad_fn, 0), (loss.grad_fn, loss.output_nr)]  # type: ignore[list-item]
        self._intercept(this, this.edges[0], less=1)
        self._intercept(this, this.edges[1])
        # DataParallel returns a mean for each replica's rows.
        targets = (self.labels if this.target is None else this.target).to(inner.device).chunk(loss.numel())
        parts = zip(inner.float().chunk(loss.numel()), targets, strict=True)
        usual = torch.stack([self.info.task.usual_loss(*part) for part in parts]).to(loss.device).view(loss.shape)
        with torch.no_grad():
            value, factor = loss.float(), torch.ones_like(usual)
            if (items := kwargs.get("num_items_in_batch")) is not None:
                # Some heads divide by the labels of the whole accumulation window instead.
                counts = torch.stack([(part != -100).sum() for part in targets]).to(loss.device).view(loss.shape)
                share = counts / torch.as_tensor(items).float().mean().to(loss.device)
                factor = factor.where((value - usual).abs() <= (value - usual * share).abs(), share)
            # accelerate keeps the bare forward when it wraps it for mixed precision.
            rounded = hasattr(self.info.model, "_original_forward") or torch.is_autocast_enabled(loss.device.type)
            slack = value * (2e-2 if rounded or inner.dtype != torch.float32 else 1e-4) + 1e-6
            self.info.loss_gap += ((value - usual * factor).abs() - slack).nan_to_num(0, 0, 0).clamp(min=0).sum()
        return loss + factor * (usual - usual.detach()), outer
