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


def _make_contiguous(module: torch.nn.Module, state: dict[str, Any], *_: Any) -> None:
    """safetensors refuses channels-last weights, and Trainer hands it a plain module's as they are."""
    state.update({name: value.contiguous() for name, value in state.items() if isinstance(value, torch.Tensor)})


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
        # FSDP shards contiguous weights only.
        if batch_transform.channels_last and not self.is_fsdp_enabled:
            self.model.to(memory_format=torch.channels_last)
            self.model.register_state_dict_post_hook(_make_contiguous)

    def compute_loss(
        self, model: torch.nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any
    ) -> Any:
        if not model.training:
            if inputs["pixel_values"].dtype == torch.uint8:  # PDD's screen; an evaluation has normalised them
                inputs["pixel_values"] = self.batch_transform(inputs["pixel_values"])
            return super().compute_loss(model, inputs, return_outputs=return_outputs, **kwargs)
        inputs["pixel_values"] = self.batch_transform(inputs["pixel_values"], training=True)
        if lone := len(inputs["pixel_values"]) == 1 < self.args.train_batch_size:
            # One row left over has no batch statistics. Trainer puts these layers back before the next step.
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                    module.eval()
        if self.batch_transform.mixup or self.batch_transform.cutmix:
            loss, outputs = self._mixed_loss(model, inputs)
        else:
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        if lone:  # it counts as one row, not as a whole batch
            loss = loss / self.args.train_batch_size
        return (loss, outputs) if return_outputs else loss

    def _mixed_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        images, targets = self.batch_transform.mix(
            inputs["pixel_values"], inputs["labels"], self.model.config.num_labels
        )
        # PDD reads the soft targets here. The model must not get them: it would switch to a multi-label loss.
        inputs["labels"] = targets
        outputs = model(pixel_values=images)
        # Smoothed by hand, so that an ignored row's all-zero target stays zero.
        smoothed = targets.lerp(targets.mean(1, keepdim=True), self.args.label_smoothing_factor)
        return F.cross_entropy(outputs["logits"], smoothed), outputs

    def prediction_step(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        pixel_values = self.batch_transform(inputs["pixel_values"].to(self.args.device))
        return super().prediction_step(model, {**inputs, "pixel_values": pixel_values}, *args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # Trainer's estimate is for text, and it recounts the parameters at every step.
        return 0
