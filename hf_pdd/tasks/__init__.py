"""Tasks turn a batch's outputs and labels into per-sample statistics. To add one, write a `Task` and list it here."""

from .base import Example, Task
from .completion import Completion, FusedCompletion
from .heads import Heads
from .multi_label import MultiLabel
from .multiple_choice import MultipleChoice
from .no_classes import Classless, NoClasses
from .pairs import Pairs
from .question_answering import QuestionAnswering
from .regression import Regression
from .segmentation import Segmentation
from .single_label import SingleLabel
from .token import Token

__all__ = ["TASK_TYPES", "Classless", "Example", "NoClasses", "SingleLabel", "Task"]

# The first that fits is taken. Those without classes go by more than shapes, so they come first.
TASK_TYPES: dict[str, type[Task]] = {
    task.name: task
    for task in (
        *(QuestionAnswering, MultipleChoice, FusedCompletion, Completion, Pairs, Heads, Regression),
        *(MultiLabel, SingleLabel, Token, Segmentation, NoClasses),
    )
}
