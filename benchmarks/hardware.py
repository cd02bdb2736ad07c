"""What the machine offers, and its description for a results page."""

import os
import platform
from pathlib import Path

import torch

# A processor without bf16 instructions emulates them, tens of times slower than it runs fp32.
FAST_BF16 = torch.cuda.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def description() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return (
        f"{processor} {'with' if FAST_BF16 else 'without'} bf16, {os.cpu_count()} cores, {device}; "
        f"PyTorch {torch.__version__}, {torch.get_num_threads()} thread(s)."
    )
