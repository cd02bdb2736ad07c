"""The small networks that the benchmarks train."""

import torch
from torch import nn


class SmallCNN(nn.Module):
    """Four 3×3 conv + BatchNorm + ReLU blocks and a linear head, for 28 to 32 px images."""

    def __init__(self, num_labels: int = 10, channels: int = 3) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width, stride in zip((16, 32, 32, 64), (2, 2, 1, 2), strict=True):
            layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
            channels = width
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * 4 * 4, num_labels))

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.layers(pixel_values)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}
