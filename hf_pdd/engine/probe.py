"""Watching one batch go through the user's model and loss: its logits, its rows' gradients, and their weights.

Weights reach the gradient in one way: autograd scales each row's gradient as it passes the model's outputs. No value
changes, so any loss works, whether the model computes it or the caller does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import Unsupported
from ..introspect.coupling import couples_rows
from ..introspect.graph import Edge, LossGraph, end_of, flows_through, origin, trace
from ..introspect.labels import find_labels
from ..introspect.model import infer_task
from ..introspect.outputs import locate, replaced
from ..tasks import Classless, Example, Task


@dataclass
class ModelInfo:
    """What the steps so far have shown about the model and its loss."""

    model: nn.Module
    keys: list[str]
    named_task: str | None
    task: Task | None = None
    label_names: Sequence[Any] = ()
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
    """As the task has reduced them, without their graph."""
    key: Any
    target: Tensor | None
    given: list[Tensor]
    others: dict[Edge, Any]
    """Where its other outputs with a value for each row come from, and their keys."""
    edges: list[Edge] = field(default_factory=list)
    sure: bool = False
    """It was given one of the batch's own tensors."""


class ForwardHook:
    """Passes calls on to a probe. A model that is copied or pickled in mid-step gets an inert one."""

    def __init__(self, probe: Probe | None = None) -> None:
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
    rows: int
    labels: Tensor | None
    """As the batch had them, before the step could pop or mix them."""
    own: Tensor | None
    """As the rows had them, before the collator could mix them."""
    weights: Tensor | None = None
    fading: bool = False
    merged: float = 1.0
    """The weights are divided by this."""
    wants_gradient: bool = False
    """Note the gradient in the backward pass even where there are no weights."""
    batches: int = 1
    """In its step."""
    backwards: int = 0
    passes: list[Pass] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    shapes: dict[Edge, Sequence[int]] = field(default_factory=dict)
    """Of the outputs. A gradient may arrive flattened."""
    gradient: Tensor | None = None
    """At the logits, once a backward pass has reached them, if it is small."""
    norms: Tensor | None = None
    """Of each row's gradient, before its weight."""
    upstream: Tensor | None = None
    """What the gradient was multiplied by, beyond the mean over the batch."""
    values: dict[str, Tensor] | None = None
    graph: LossGraph | None = None
    obstacle: Unsupported | None = None
    _scored: tuple[Tensor, Tensor, Tensor] | None = None
    handles: list[Any] = field(default_factory=list)
    static_graph: bool = False
    """DDP then takes the first backward pass for the real one."""

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        """A hook sees the logits whichever methods a subclass overrides."""
        self.follow(self.batch)
        # DDP's outputs hide where they came from.
        hooked = model.module if isinstance(model, DistributedDataParallel) else model
        self.static_graph = hooked is not model and bool(model.static_graph)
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
        if self._scored is None:
            first = self.own_passes[0]
            target = first.target if first.target is not None else find_labels(self.batch, self.info.keys)
            target = target if isinstance(target, Tensor) and target.shape[:1] == (self.rows,) else self.labels
            target = first.logits if target is None else moved(target, first.logits.device)
            # Hard labels that the step swapped in are what the rows were trained on.
            own = target if self.own is None or target.shape == self.own.shape else moved(self.own, target.device)
            self._scored = first.logits, target, own
        return self._scored

    def measure(self) -> dict[str, Tensor]:
        task, (logits, target, own) = self.info.task, self.scored()
        assert task is not None
        if isinstance(task, Classless):  # not kept, since another head's gradient may follow
            return task.measure(logits, target, self.difficulty())
        self.values = self.values or task.measure(logits, target, own)
        return self.values

    def on_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        info, rows = self.info, self.rows
        loss_key, loss, keys, tensors = locate(output, rows)
        # A pass without gradients (a teacher, pseudo-labels, an evaluation) trains on nothing.
        if not keys or (logits := tensors.pop(key := keys[0])).grad_fn is None:
            return None
        if info.task is None:
            batch = {**self.batch, **kwargs} if isinstance(self.batch, Mapping) else kwargs
            seen = Example(info.model, batch, rows, self.own, info.label_names, logits.detach(), key, len(keys) > 1)
            last = None if loss is None else loss.grad_fn
            try:
                info.task = infer_task(seen._replace(named=info.named_task, loss=last.name() if last else ""))
            except Unsupported as error:  # raised after the step, which may still count
                self.obstacle = error
                return None
        if len(logits) != rows * info.task.copies:
            return None
        target = find_labels(kwargs, info.keys)
        target = target if isinstance(target, Tensor) and len(target) == rows else None
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        others = {origin(v): name for name, v in tensors.items() if v.shape[:1] == (rows,) and v.grad_fn is not None}
        held = info.task.reduce(logits.detach(), self.labels if target is None else target)  # type: ignore[arg-type]
        this = Pass(held, key, target, given, others, [origin(logits)])
        self.shapes |= {this.edges[0]: logits.shape, **{edge: tensors[name].shape for edge, name in others.items()}}
        this.sure = any(value is tensor for value in given for tensor in self.tensors)
        self.passes.append(this)
        self._scored = None
        if self.weights is not None and loss is not None and loss.requires_grad and info.task.num_classes:
            info.fused = not flows_through(end_of(loss), this.edges[0]) if info.fused is None else info.fused
            if info.fused:
                unfused = self._unfused(this, logits, loss, kwargs)
                return replaced(output, dict(zip((loss_key, key), unfused, strict=True)))
        self._intercept(this, this.edges[0])
        return None

    def on_loss(self, loss: Tensor) -> LossGraph:
        """Find which outputs `loss` uses, and weight those beside the logits too."""
        passes = self.own_passes
        others = {edge: (each, name) for each in passes for edge, name in each.others.items()}
        edges = {edge for each in passes for edge in each.edges}
        graph = trace(loss, edges | others.keys())
        if used := [(edge, *others[edge]) for edge in others if edge in graph.reached and edge not in edges]:
            names = tuple(name for _, _, name in used)
            if names not in self.info.nested:
                ends = [passes[0].edges[0], *(edge for edge, _, _ in used)]
                self.info.nested[names] = any(a != b and flows_through(a, b) for a in ends for b in ends)
            # Features that also feed the logits would be weighted twice.
            if self.info.nested[names]:
                graph = graph._replace(hidden=True)
            else:
                for edge, each, _ in used:
                    self._intercept(each, edge)
        self.graph = graph
        return graph

    def mixes_rows(self, loss: Tensor, graph: LossGraph, thorough: bool) -> bool:
        """Whether the loss sets rows against one another. `thorough` takes two backward passes."""
        if graph.has_products:
            return True
        if not thorough or graph.hidden or not graph.built_in or self.static_graph or not graph.reached:
            return False
        # Only on a few scores for each row do those passes cost little.
        small = all(len(self.shapes.get(edge, ())) in (1, 2) for edge in graph.reached)
        return small and couples_rows(loss, graph.reached, self._by_row)

    def add_gradient(self, edge: Edge, gradient: Tensor) -> None:
        assert self.info.task is not None
        norms = torch.linalg.vector_norm(self._by_row(gradient), dim=(0, 2), dtype=torch.float32)
        if len(shape := self.shapes.get(edge, ())) > 2 and self.info.task.per_row_loss:
            # Such a head's loss is a mean over tokens or pixels, beside which a wrong one would look nearly right.
            labelled = gradient.reshape(shape).any(2 if len(shape) == 3 else 1).sum()
            norms = norms * (labelled / shape[0]).clamp(min=1)
        if self.norms is None and gradient.ndim < 3:
            self.gradient = gradient
        self.norms = norms if self.norms is None else self.norms.hypot(norms.to(self.norms.device))

    def difficulty(self) -> Tensor:
        assert self.info.task is not None
        logits, target, _ = self.scored()
        if self.norms is None:
            return logits.new_full((self.rows,), torch.nan, dtype=torch.float32)
        norms = self.norms if self.upstream is None else self.norms / self.upstream.to(self.norms.device)
        return self.info.task.difficulty(logits, target, norms.to(logits.device))

    def _by_row(self, gradient: Tensor) -> Tensor:
        assert self.info.task is not None
        return gradient.reshape(self.info.task.copies, self.rows, -1)

    def _intercept(self, owner: Pass, edge: Edge, less: int = 0) -> None:
        """When the gradient arrives at `edge`, note its norms, and scale it by the weights minus `less`."""
        if self.weights is None and not self.wants_gradient:
            return
        node, index = edge

        def scale(gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if (gradient := gradients[index]) is None:
                return None
            if own := any(each is owner for each in self.own_passes):
                self.add_gradient(edge, gradient)
            if self.weights is None:
                return None
            factors: Any = self._row_weights(gradient.device)[:, None] if own else 1.0
            scaled = self._by_row(gradient) * (factors - less if less else factors)
            return (*gradients[:index], scaled.to(gradient.dtype).view(gradient.shape), *gradients[index + 1 :])

        self.handles.append(node.register_prehook(scale))

    def _row_weights(self, device: torch.device) -> Tensor:
        assert self.info.task is not None and self.weights is not None
        weights = moved(self.weights, device)
        if self.fading and self.info.task.fading:
            misses = self.info.task.misses(self.measure()).to(device)
            weights = weights / ((weights - 1) * misses + 1).clamp(min=1e-12)
        return weights if self.merged == 1 else weights / self.merged

    def _unfused(self, this: Pass, logits: Tensor, loss: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """A loss and logits whose gradients can be weighted. The loss must equal the task's usual one.

        It gains a term of value 0, whose gradient is the one that the weights would have added.
        """
        assert self.info.task is not None and self.labels is not None
        inner, outer = logits.clone(), logits.clone()
        this.edges = [end_of(inner), end_of(outer), end_of(loss)]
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
