"""A language model's completion of a prompt. A row is right only if every token of it is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Example, Task
from .no_classes import Classless


@dataclass(frozen=True)
class Completion(Classless):
    shift: int = 0
    """How far ahead of its logits a label stands: 1 in a causal model."""

    name = "completion"
    per_row_loss = False
    screen_batches = 1  # the logits are most of a batch's memory

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        logits, labels, tokens = seen.logits, seen.labels, seen.batch.get("input_ids", torch.empty(0))
        if labels is None or logits.ndim != 3 or labels.shape != logits.shape[:2] or labels.is_floating_point():
            return None
        if getattr(seen.model, "get_output_embeddings", lambda: None)() is not None:
            # A masked model's labels are drawn afresh each time. Shifted, they are never right, so all rows stay.
            return cls(0, shift=int(not getattr(seen.config, "is_encoder_decoder", False)))
        for ahead in (0, 1) if getattr(tokens, "shape", None) == labels.shape else ():
            targets = labels[:, : labels.shape[1] - ahead]
            if ((targets == tokens[:, ahead:]) | (targets < 0)).all() and (targets > 1).any():
                return cls(0, shift=1 - ahead)
        return None

    def reduce(self, logits: Tensor, target: Tensor) -> Tensor:
        """1 for a row in which some label is not the likeliest token. Nothing of the vocabulary's size is kept."""
        target, length = target[:, self.shift :].to(logits.device), logits.shape[1] - self.shift
        own = logits[:, :length].gather(2, target.clamp(min=0)[..., None])[..., 0]
        return ((own < logits.amax(2)[:, :length]) & (target >= 0)).any(1).float()

    def measure(self, logits: Tensor, target: Tensor, difficulty: Tensor) -> dict[str, Tensor]:
        return {"doubt": torch.maximum(logits, super().measure(logits, target, difficulty)["doubt"])}

    def gradient_scale(self, logits: Tensor, target: Tensor) -> Tensor:
        return (target[:, self.shift :] >= 0).sum()


class FusedCompletion(Classless):
    """A fused head, such as TRL's, returns each label's log-probability and no logits."""

    name = "fused_completion"
    per_row_loss = False

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        return (
            cls(0)
            if seen.key == "log_probs"
            and seen.logits.ndim == 2
            and "input_ids" in seen.batch
            and getattr(seen.labels, "ndim", 0) == 2
            else None
        )

    def difficulty(self, logits: Tensor, target: Tensor, norms: Tensor) -> Tensor:
        """The gradient at a log-probability is constant. This is about the one at the logits."""
        return 2**0.5 * torch.linalg.vector_norm(logits.float().expm1(), dim=1)
