"""What the machine offers, and its description for a results page."""

import os
import platform
import re
from pathlib import Path

import torch

GPU = torch.cuda.is_available()
# A processor without bf16 instructions emulates them, tens of times slower than it runs fp32.
FAST_BF16 = GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def device_name() -> str:
    return torch.cuda.get_device_name() if GPU else "CPU"


def processor() -> str:
    """A virtual machine gives one name to processors of very different speeds, so the family goes with it."""
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(.+?)\s*: (.*)", info.read_text() if info.exists() else ""))
    return f"{facts['model name']} (family {facts['cpu family']})" if "cpu family" in facts else platform.machine()


def description() -> str:
    device = device_name() if GPU else "no GPU"
    return (
        f"{processor()} {'with' if FAST_BF16 else 'without'} bf16, {os.cpu_count()} cores, {device}; "
        f"PyTorch {torch.__version__}, {torch.get_num_threads()} thread(s)."
    )
