"""The small networks that the benchmarks train."""

import torch
from torch import nn


class SmallCNN(nn.Module):
    """Four 3×3 conv + BatchNorm + ReLU blocks and a linear head, for 28 to 32 px images."""

    def __init__(self, num_labels: int = 10, channels: int = 3) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width, stride in zip((16, 32, 32, 64), (2, 2, 1, 2), strict=True):
            layers += _block(channels, width, stride)
            channels = width
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 4 * 4, num_labels))

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.layers(pixel_values)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class SmallFCN(nn.Module):
    """A fully convolutional segmenter: three stages score the classes, and the scores add up at half resolution."""

    def __init__(self, num_labels: int) -> None:
        super().__init__()
        stages = _block(1, 16, 2), _block(16, 32, 2), [*_block(32, 48, 2), *_block(48, 64, 1), *_block(64, 64, 1)]
        self.stages = nn.ModuleList(nn.Sequential(*stage) for stage in stages)
        self.heads = nn.ModuleList(nn.Conv2d(width, num_labels, 1) for width in (16, 32, 64))
        self.to(memory_format=torch.channels_last)

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        features, scores = pixel_values, []
        for stage, head in zip(self.stages, self.heads, strict=True):
            scores.append(head(features := stage(features)).float())
        logits = (scores[0] + _doubled(scores[1] + _doubled(scores[2]))).contiguous()
        return {"loss": nn.functional.cross_entropy(_doubled(logits), labels), "logits": logits}


def crop_last_stage(network: nn.Module) -> nn.Module:
    """A timm ResNet that trains as before on images of up to 32 px, in less of a CPU's time.

    Its last stage is then one pixel wide, so all but the centre of its kernels meets only padding.
    """
    for conv in network.get_submodule("timm_model.layer4").modules():
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3) and conv.stride == (1, 1):
            conv.weight = nn.Parameter(conv.weight.detach()[..., 1:2, 1:2].clone())
            conv.kernel_size, conv.padding = (1, 1), (0, 0)
    return network


def _block(channels: int, width: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]


def _doubled(scores: torch.Tensor) -> torch.Tensor:
    return nn.functional.interpolate(scores, scale_factor=2, mode="bilinear")
