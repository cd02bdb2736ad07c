"""Tasks turn a batch's logits and labels into per-sample statistics. To add one, write a `Task` and list it here."""

from .base import Task
from .multi_label import MultiLabel
from .no_classes import NoClasses
from .segmentation import Segmentation
from .single_label import SingleLabel
from .token import Token

TASK_TYPES: dict[str, type[Task]] = {
    task.name: task for task in (MultiLabel, SingleLabel, Token, Segmentation, NoClasses)
}
