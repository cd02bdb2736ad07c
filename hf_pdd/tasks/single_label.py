"""One class a row."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .base import Example, Stats, Task, binary, two_or_more, void

# With less of a mixed input than this, a row's own label is not what the step was about.
_LEAST_OWN_SHARE = 0.25


class SingleLabel(Task):
    name = "single_label"
    many_classes = False

    @classmethod
    def infer(cls, seen: Example) -> Task | None:
        logits, labels = seen.logits, seen.labels
        if labels is None:
            return None
        width = logits[0].numel()
        as_ids = labels.numel() == len(logits) and (
            not (labels.is_floating_point() and labels.frac().any()) if width > 1 else binary(labels)
        )
        fits = as_ids or (labels.shape == logits.shape and binary(labels))
        return cls(max(width, 2)) if logits.ndim <= 2 and fits else None

    def measure(self, logits: Tensor, target: Tensor, own: Tensor) -> dict[str, Tensor]:
        logits = two_or_more(logits.reshape(len(logits), -1))
        log_p = logits.log_softmax(1, dtype=torch.float32)
        own = own.round() if own.is_floating_point() and own.shape != logits.shape else own
        label = own.argmax(1) if own.shape == logits.shape else own.reshape(-1).long()
        index = label.clamp(0, self.num_classes - 1)[:, None]
        if target.shape == logits.shape:
            # Mixup: take the partner's share out of the prediction, and judge what is left.
            log_p = (log_p.exp() - target.scatter(1, index, 0)).clamp(min=1e-12).log().log_softmax(1)
            share = target.gather(1, index)[:, 0].float()
        else:
            share = log_p.new_ones(len(log_p))
        top, prediction = log_p.max(1)
        return {"label": label, "prediction": prediction, "top": top, "own": log_p.gather(1, index), "share": share}

    def misses(self, values: dict[str, Tensor]) -> Tensor:
        return 1 - values["own"][:, 0].exp()

    def misfit(self, values: Stats) -> str | None:
        if (top := values["label"].max()) < self.num_classes:
            return None
        return (
            f"a batch has the label {top}, but the model's logits stand for {self.num_classes} classes. If labels are "
            "classes, number them from 0 in the data set or the collator. If they are numbers, set task='regression'"
        )

    def finish(self, values: Stats, failed: np.ndarray, positions: np.ndarray) -> Stats:
        label, loss, confidence = values["label"], -values["own"][:, 0], np.exp(values["top"])
        unlabelled = (label < 0) | (label >= self.num_classes)
        failed = failed | ~np.isfinite(loss)
        stats = {
            "label": np.where(unlabelled, -1, label).astype(np.int32),
            "prediction": np.where(failed, -1, values["prediction"]).astype(np.int32),
            "judged": unlabelled | (values["share"] >= _LEAST_OWN_SHARE),
            "loss": loss,
            "confidence": confidence,
            # The half that ignores the label keeps wrong labels from standing out.
            "doubt": 1 - (np.exp(-loss) + confidence) / 2,
        }
        return void(stats, failed | unlabelled)

    def usual_loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if logits.numel() == len(logits):
            known = target.reshape(-1) >= 0
            losses = functional.binary_cross_entropy_with_logits(logits.reshape(-1), target.reshape(-1).float(), known)
            return losses * len(known) / known.sum()
        hard = target.shape != logits.shape
        return functional.cross_entropy(
            logits, target.reshape(-1).clamp(min=-1) if hard else target, ignore_index=-1 if hard else -100
        )
