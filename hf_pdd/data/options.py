"""The settings that say what to read, and how."""

from dataclasses import dataclass, field
from typing import Any


def option(help: str, default: Any = None, **argparse: Any) -> Any:
    return field(default=default, metadata={"help": help, **argparse})


@dataclass(frozen=True)
class DataOptions:
    dataset: str | None = option("A Hub id, a folder, a file or an archive.")
    dataset_config: str | None = option("The data set's configuration, if it has several.")
    eval_dataset: str | None = option("A second folder or file to evaluate on.")
    eval_split: str | None = option("By default validation, else test, else a tenth of train.")
    label_column: str | None = option("The column with the labels, if it has an unusual name.")
    columns: list[str] | None = option("The names of the columns, for tables without a header.")
    sheet: str | None = option("The sheet of a workbook that has several.")
    encoding: str | None = option("For files that are not UTF-8, UTF-16 or Windows-1252.")
    quotes: str | None = option("csv if quotes enclose cells, none if they are text.", choices=["csv", "none"])
    no_label: str | None = option("A value that marks a row without a label.")
    exact_labels: bool = option("Every distinct label is a class, as typed.", False)
    train_fraction: float = option("Train on this share of the train split.", 1.0)
    max_train_samples: int | None = option("Train on at most this many random rows.")
    max_eval_samples: int | None = option("Evaluate on at most this many random rows.")

    @property
    def named_columns(self) -> list[str]:
        """The columns that the user has named."""
        names = [value for name, value in vars(self).items() if name.endswith("_column") and value]
        return [*names, *(getattr(self, "text_columns", None) or [])]
