"""Fine-tuning through LoRA. The saved model has the adapter merged in, so it loads without PEFT."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def with_lora(model: Any, rank: int, alpha: int | None) -> nn.Module:
    """Adapt every linear layer and plain convolution of the body, and train a new head whole."""
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise ValueError("--lora_r needs PEFT: pip install 'hf_pdd[lora]'.") from None

    if network := getattr(model, "timm_model", None):
        heads = [name for name, module in model.named_modules() if module is network.get_classifier()]
    else:
        outside = ((name, child) for name, child in model.named_children() if child is not model.base_model)
        heads = [name for name, child in outside if any(True for _ in child.parameters())]
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D | nn.Conv2d) and getattr(module, "groups", 1) == 1
        if not any(f"{name}.".startswith(f"{head}.") for head in heads)
    ]
    new = None if model.can_generate() else heads  # a language model's head is pretrained
    config = LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, target_modules=targets, modules_to_save=new)
    return get_peft_model(model, config)
