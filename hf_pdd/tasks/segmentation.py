"""One class for each pixel of a row."""

from torch import Tensor
from torch.nn import functional

from .base import Example, Task, two_or_more
from .token import Token, are_class_ids


class Segmentation(Token):
    name = "segmentation"
    fading = True

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        logits, labels = seen.logits, seen.labels
        if labels is None:
            return None
        masks = logits.ndim == 4 and labels.ndim >= 3 and labels[0, ..., 0, 0].numel() == 1
        ignored = getattr(seen.config, "semantic_loss_ignore_index", getattr(seen.config, "loss_ignore_index", -100))
        return cls(max(logits.shape[1], 2), ignored) if masks and are_class_ids(labels, logits.shape[1]) else None

    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        # Sample the mask at the centre of each logit: enlarging the logits would cost as much as the loss does.
        masks = target.reshape(len(target), 1, *target.shape[-2:]).float()
        target = functional.interpolate(masks, logits.shape[2:], mode="nearest-exact")
        return self._measure_elements(two_or_more(logits).flatten(2), target.flatten(1))

    def gradient_scale(self, logits: Tensor, target: Tensor) -> float:
        return len(logits) * (logits.shape[2] * logits.shape[3]) ** 0.5

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        enlarged = functional.interpolate(two_or_more(logits), size=target.shape[-2:], mode="bilinear")
        return self._cross_entropy(enlarged, target.reshape(len(target), *target.shape[-2:]))
