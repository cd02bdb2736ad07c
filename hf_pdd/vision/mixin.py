"""The trainer's side of the fast image path."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from .augment import BatchTransform
from .batches import collate_images

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class ImageBatchMixin(_Base):
    """Lets a `Trainer` or a `PDDTrainer` take uint8 batches, which it augments and normalises on its device.

    ```python
    class ImageTrainer(ImageBatchMixin, PDDTrainer): ...

    ImageTrainer(model, args, train_dataset=TensorImages(images, labels), batch_transform=BatchTransform(shift=2))
    ```
    """

    def __init__(self, *args: Any, batch_transform: BatchTransform, **kwargs: Any) -> None:
        kwargs.setdefault("data_collator", collate_images)
        super().__init__(*args, **kwargs)
        self.batch_transform = batch_transform
        # Image models return a batch mean even if `forward` takes **kwargs; Trainer would then sum over accumulation.
        self.model_accepts_loss_kwargs = False
        if batch_transform.channels_last:
            self.model.to(memory_format=torch.channels_last)

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any
    ) -> Any:
        transform = self.batch_transform
        if model.training:
            inputs["pixel_values"] = transform(inputs["pixel_values"], training=True)
        if not (model.training and (transform.mixup or transform.cutmix)):
            return super().compute_loss(model, inputs, return_outputs=return_outputs, **kwargs)

        # PDD reads the soft targets from `inputs`. The model must not get them: it would switch to a multi-label loss.
        inputs["pixel_values"], inputs["labels"] = transform.mix(
            inputs["pixel_values"], inputs["labels"], self.model.config.num_labels
        )
        outputs = model(pixel_values=inputs["pixel_values"])
        targets, smoothing = inputs["labels"], self.args.label_smoothing_factor
        # Smoothed by hand, so that an ignored row's all-zero target stays zero.
        loss = F.cross_entropy(outputs["logits"], targets.lerp(targets.mean(1, keepdim=True), smoothing))
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        pixel_values = self.batch_transform(inputs["pixel_values"].to(self.args.device))
        return super().prediction_step(model, {**inputs, "pixel_values": pixel_values}, *args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # Trainer's estimate is for text, and it recounts the parameters at every step.
        return 0
