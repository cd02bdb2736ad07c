"""What the machine offers, and its description for a results page."""

import os
import platform
from pathlib import Path

import torch

GPU = torch.cuda.is_available()
# A processor without bf16 instructions emulates them, tens of times slower than it runs fp32.
FAST_BF16 = GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def device_name() -> str:
    return torch.cuda.get_device_name() if GPU else "CPU"


def description() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    device = device_name() if GPU else "no GPU"
    return (
        f"{processor} {'with' if FAST_BF16 else 'without'} bf16, {os.cpu_count()} cores, {device}; "
        f"PyTorch {torch.__version__}, {torch.get_num_threads()} thread(s)."
    )
