"""Watching the forward passes of one training step, and weighting their rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .labels import find_labels
from .outputs import locate, replaced
from .recognise import recognise
from .tasks import Task
from .weights import flows_through, origin, scale_rows, scaled_view

UNWEIGHTED = "PDDConfig.paper(), which needs no weights"


def _sorted_rows(tensor: Tensor) -> list[bytes]:
    return sorted(row.detach().double().numpy().tobytes() for row in tensor)


@dataclass
class Findings:
    """What the steps so far have shown about the model."""

    model: nn.Module
    keys: list[str]
    named_task: str | None
    task: Task | None = None
    fused: bool | None = None
    """The model's own loss does not pass through the logits that it returns."""
    loss_gap: Any = 0.0
    """Where fused: how far the model's loss has been from the task's usual one, beyond rounding."""

    def check_loss(self) -> None:
        if self.loss_gap > 0:
            raise ValueError(
                "PDD's row weights cannot reach the model's own loss: it is not the task's usual cross-entropy, and "
                "autograd does not show it passing through the returned logits, as under torch.compile or "
                "DataParallel. Return the logits that the loss uses, or compute the loss outside the model (in "
                f"compute_loss_func), or use {UNWEIGHTED}."
            )
        self.loss_gap = 0.0


@dataclass
class Step:
    """A forward hook for one batch. However many passes the step makes, one of them is scored."""

    findings: Findings
    batch: Any
    labels: Tensor
    """As the batch had them, before the step could pop or mix them."""
    own: Tensor
    """As the rows had them, before the collator could mix them."""
    weights: Tensor | None
    fading: bool
    logits: Tensor | None = None
    target: Tensor | None = None
    given: list[Tensor] = field(default_factory=list)
    """The tensors that the scored pass was given."""
    reading: dict[str, Tensor] | None = None
    """The task's reading of the scored pass, once something has needed it."""
    weighted: bool = False
    _sure: bool = False
    _tensors: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        values = self.batch.values() if isinstance(self.batch, Mapping) else self.batch
        self._tensors = [value for value in values if isinstance(value, Tensor)]

    def reordered(self) -> bool:
        """Whether the model got one of the batch's tensors only with its rows in another order."""
        for tensor in self._tensors:
            alike = [t.cpu() for t in self.given if tensor.ndim and (t.shape, t.dtype) == (tensor.shape, tensor.dtype)]
            if alike and not any(torch.equal(tensor.cpu(), other) for other in alike):
                rows = _sorted_rows(tensor.cpu())
                if any(_sorted_rows(other) == rows for other in alike):
                    return True
        return False

    def scored(self) -> tuple[Tensor, Tensor, Tensor]:
        """What a task reads: the scored pass's logits, its target, and the rows' own labels."""
        assert self.logits is not None
        target = self.target if self.target is not None else find_labels(self.batch, self.findings.keys)
        fits = isinstance(target, Tensor) and target.shape[:1] == self.labels.shape[:1]
        target = (target if fits else self.labels).to(self.logits.device, non_blocking=True)
        # Hard labels that the step swapped in are what the rows were trained on.
        own = target if target.shape == self.own.shape else self.own.to(target.device, non_blocking=True)
        return self.logits, target, own

    def read(self) -> dict[str, Tensor]:
        assert self.findings.task is not None
        self.reading = self.reading or self.findings.task.read(*self.scored())
        return self.reading

    def on_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        findings = self.findings
        loss_key, loss, logits_key, logits = locate(output, len(self.labels))
        # A pass without gradients (a teacher, pseudo-labels, an evaluation) trains on nothing.
        if logits is None or logits.grad_fn is None:
            return None
        if findings.task is None:
            findings.task = recognise(findings.named_task, findings.model, logits, self.own)

        target = find_labels(kwargs, findings.keys)
        target = target if isinstance(target, Tensor) and len(target) == len(logits) else None
        # Score the first pass that was given the batch's own tensors; failing that, the first pass.
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        sure = any(value is tensor for value in given for tensor in self._tensors)
        if self.logits is None or (sure and not self._sure):
            self.logits, self.target, self.given, self._sure = logits.detach(), target, given, sure
            self.reading = None

        if self.weights is None:
            return None
        self.weights = self.weights.to(logits.device, non_blocking=True)
        edge = origin(logits)
        if loss is not None and loss.requires_grad:
            if findings.fused is None:
                findings.fused = not flows_through(loss, edge)
            if findings.fused:
                loss = self._reweighted(loss, logits, self.labels if target is None else target, kwargs)
                return replaced(output, {loss_key: loss, logits_key: scaled_view(logits, self._weigh)})
        scale_rows(edge, self._weigh)
        return None

    def _weigh(self) -> Tensor:
        task, weights = self.findings.task, self.weights
        assert task is not None and weights is not None
        self.weighted = True
        if not self.fading:
            return weights
        return weights / ((weights - 1) * task.misses(self.read()) + 1)

    def _reweighted(self, loss: Tensor, logits: Tensor, target: Tensor, kwargs: Any) -> Tensor:
        """Add the gradient that the weights would have added, from the usual loss, which `loss` must equal."""
        assert self.findings.task is not None
        target = target.to(logits.device)
        usual = self.findings.task.usual_loss(scaled_view(logits, lambda: self._weigh() - 1).float(), target)
        with torch.no_grad():
            value, factor = loss.float().mean(), torch.ones_like(usual)
            if (items := kwargs.get("num_items_in_batch")) is not None:
                # Some heads divide by the labels of the whole accumulation window instead.
                share = (target != -100).sum() / torch.as_tensor(items).float().mean() / loss.numel()
                factor = factor.where((value - usual).abs() <= (value - usual * share).abs(), share)
            exact = logits.dtype == torch.float32 and loss.numel() == 1 and not self._autocast()
            slack = value * (1e-4 if exact else 2e-2) + 1e-6
            self.findings.loss_gap += ((value - usual * factor).abs() - slack).nan_to_num(0, 0, 0)
        return loss + factor * (usual - usual.detach())

    def _autocast(self) -> bool:
        # accelerate keeps the bare forward here when it wraps it for mixed precision.
        return hasattr(self.findings.model, "_original_forward") or torch.is_autocast_enabled(self.own.device.type)
