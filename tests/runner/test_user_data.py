"""Folders and tables as users have them."""

import json
from pathlib import Path

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value
from tiny_data import picture, write_folders

from hf_pdd.data.folders import IMAGES
from hf_pdd.data.sources import find_splits
from hf_pdd.data.splits import load_splits
from hf_pdd.runner.options import Options


def folders(root, **options):
    return load_splits(Options(str(root), model="any", **options), IMAGES)


def tables(path, **options):
    return load_splits(Options(str(path), model="any", **options))


def folder_and_class(splits, split):
    paths = [Path(cell["path"]) for cell in split.rows.with_format("arrow")[:]["image"].to_pylist()]
    return [(path.parent.name, splits.class_names[label]) for path, label in zip(paths, split.labels, strict=True)]


def test_any_name_can_be_a_class_and_clutter_is_passed_over(tmp_path):
    classes = ["2", "10", "test_tube", "train", "val", "猫 [и] café"]
    write_folders(tmp_path / "my data", classes, 5, suffix=" copy.JPG")
    write_folders(tmp_path / "my data", [".ipynb_checkpoints", "__MACOSX"], 1)
    for clutter in (".DS_Store", "labels.csv", "10/Thumbs.db", "10/._0.JPG"):
        (tmp_path / "my data" / clutter).write_text("x")

    splits = folders(tmp_path / "my data")

    assert splits.class_names == classes
    assert (len(splits.train), len(splits.eval)) == (27, 3)
    pairs = folder_and_class(splits, splits.train) + folder_and_class(splits, splits.eval)
    assert sorted(pairs) == sorted((name, name) for name in classes * 5)


def test_ids_agree_when_validation_lacks_a_class_and_test_has_no_labels(tmp_path):
    write_folders(tmp_path / "d/Train", ["ant", "bee", "train"], 2)
    write_folders(tmp_path / "d/valid", ["bee", "train"], 1)
    write_folders(tmp_path / "d", ["test"], 3)

    splits = folders(tmp_path / "d")

    assert splits.eval.labels.tolist() == [1, 2]
    assert len(splits.train) == 6
    with pytest.raises(ValueError, match="no labelled rows in test"):
        folders(tmp_path / "d", eval_split="test")


def test_an_unlabelled_test_split_is_not_evaluated_on(tmp_path, caplog):
    write_folders(tmp_path / "d/train", ["ant", "bee"], 10)
    write_folders(tmp_path / "d", ["test"], 3)

    splits = folders(tmp_path / "d")

    assert (len(splits.train), len(splits.eval)) == (18, 2)
    assert "test split has no labels" in caplog.text


def test_a_class_that_only_validation_has_is_named(photos):
    (photos / "val/fox").rename(photos / "val/foxx")
    with pytest.raises(ValueError, match=r"lacks: \['foxx'\]. Did you mean fox"):
        folders(photos)


def test_images_without_class_folders_are_refused(tmp_path):
    write_folders(tmp_path / "d", ["train", "test"], 3)
    with pytest.raises(ValueError, match="one folder for each class"):
        folders(tmp_path / "d")


def test_a_file_added_later_is_found(photos):
    before = len(folders(photos).train)
    picture(0).save(photos / "train/cat/new.png")
    assert len(folders(photos).train) == before + 1


ROWS = [("north, or so", "NA"), ("agent; café", "007"), ("seven", "7"), ("null", "None")]
CSV = 'text,label\n"north, or so",NA\nagent; café,007\nseven,7\nnull,None\n'
JSON_LINES = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", 'text;Label;\nnorth, or so;NA;\n;;\n"agent; café";007;\n\nseven;7;\nnull;None;\n;;\n'),
        ("a.csv", "\n,\n" + CSV.replace(",label", ", label").replace(",7", ", 7 ")),
        ("a.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("a.jsonl", JSON_LINES.replace('"7"', "7")),
        ("a.jsonl", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
    ],
)
def test_tables_are_read_as_typed(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())

    splits = tables(tmp_path / name, eval_dataset=str(tmp_path / name))

    for split in (splits.train, splits.eval):
        assert list(zip(split.rows["text"], [splits.class_names[i] for i in split.labels], strict=True)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", ("text,label\n" + "привет как дела у вас,1\n" * 30).encode("cp1251"), "--encoding"),
        ("a.csv", CSV.replace('"', "").encode(), "line 2.*double quotes"),
        ("a.csv", b"text,label\n", "has no rows"),
        ("a.csv", CSV.replace("label", "kind").encode(), r"--label_column which of the columns \['text', 'kind'\]"),
        ("a.csv", CSV.encode(), "none can be held out"),
        ("a.jsonl", JSON_LINES.encode() + b'{"text": "cut', "Line 5"),
        ("a.jsonl", b'{"text": "a", "labels": ["x", "y"]}\n{"text": "b", "labels": []}', "holds lists"),
        ("a.xlsx", b"PK", "as a workbook"),
        ("a.pdf", b"%PDF", "Give a folder, an archive, or"),
        ("a.zip", b"PK", "Cannot unpack"),
        ("a.parquet", b"not Parquet", "Cannot read the Parquet files"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tables(tmp_path / name)


def test_splits_are_found_by_file_name_and_rows_without_a_label_are_reported(tmp_path, caplog):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/intents_train.csv").write_text(CSV + "no label,\n", encoding="utf-8")
    (tmp_path / "d/intents_dev.csv").write_text("text,label\nx,NA\n")

    splits = tables(tmp_path / "d")

    assert (len(splits.train), [splits.class_names[i] for i in splits.eval.labels]) == (4, ["NA"])
    assert "1 rows of the train split that have no label; the first is intents_train.csv:6" in caplog.text


def test_class_labels_are_matched_by_name(tmp_path):
    def split(names, labels):
        features = Features({"text": Value("string"), "kind": ClassLabel(names=names)})
        return Dataset.from_dict({"text": ["x"] * len(labels), "kind": labels}, features)

    DatasetDict(train=split(["b", "a", "c"], [0, 1, 2]), dev=split(["a", "b"], [0, 0, 1])).save_to_disk(tmp_path / "d")

    splits = tables(tmp_path / "d")

    assert (splits.class_names, splits.eval.labels.tolist()) == (["b", "a", "c"], [1, 1, 0])


def test_a_subset_keeps_every_class(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "x,common\n" * 200 + "y,rare\n")

    splits = tables(tmp_path / "a.csv", max_train_samples=5, max_eval_samples=3)

    assert (sorted(splits.train.rows["text"]), len(splits.eval)) == (["x"] * 4 + ["y"], 3)


def test_split_folders_may_have_longer_names(tmp_path):
    write_folders(tmp_path / "d/seg_train", ["cat", "dog"], 3)
    write_folders(tmp_path / "d/val-set", ["cat", "dog"], 1)
    splits = folders(tmp_path / "d")
    assert (splits.class_names, len(splits.train), len(splits.eval)) == (["cat", "dog"], 6, 2)


@pytest.mark.parametrize(("name", "separator"), [("rows.tsv", "\t"), ("rows.csv", ",")])
def test_a_stray_quote_does_not_swallow_rows(tmp_path, name, separator):
    lines = ["text;label", *(f"row {row};{'ab'[row % 2]}" for row in range(20))]
    lines[3] = '"first; second\nthird";a'
    (tmp_path / name).write_text("\n".join(lines).replace(";", separator))
    splits = tables(tmp_path / name)
    assert len(splits.train) + len(splits.eval) == 20

    lines[3], lines[9] = '"open;a', 'close";b'
    (tmp_path / name).write_text("\n".join(lines).replace(";", separator))
    if separator == ",":
        with pytest.raises(ValueError, match=r"line 4.*swallows the rows.*--quotes"):
            tables(tmp_path / name)
    splits = tables(tmp_path / name, quotes="none" if separator == "," else None)
    assert len(splits.train) + len(splits.eval) == 20


def test_a_file_that_is_left_out_is_named(tmp_path, caplog):
    for name in ("train.csv", "more_rows.csv"):
        (tmp_path / name).write_text("text,label\n" + "x,a\ny,b\n" * 5)
    tables(tmp_path)
    assert "Not training on more_rows.csv" in caplog.text


def test_real_numbers_are_not_classes(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"x,{row % 37 / 37:.3f}\n" for row in range(80)))
    with pytest.raises(ValueError, match="real numbers"):
        tables(tmp_path / "rows.csv")


def test_both_spellings_of_an_accent_are_one_class(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n" + "x,caf\u00e9\ny,cafe\u0301\nz,tea\n" * 5, encoding="utf-8")
    assert tables(tmp_path / "rows.csv").class_names == ["caf\u00e9", "tea"]


def test_a_split_that_is_not_used_is_not_converted(tmp_path):
    """A folder with a data set card is loaded as one on the Hub is."""
    splits = "".join(f"  - {{split: {name}, path: {name}.csv}}\n" for name in ("train", "dev", "extra"))
    features = "  - {name: text, dtype: string}\n  - name: label\n    dtype: {class_label: {names: [cold, hot]}}\n"
    info = f"dataset_info:\n- config_name: main\n  features:\n{features}"
    (folder := tmp_path / "cards").mkdir()
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: main\n  data_files:\n{splits}{info}---\n")
    for name, text in {
        "train": "text,label\na,0\nb,1\n",
        "dev": "text,label\nc,1\n",
        "extra": "text,label\nd,?\n",
    }.items():
        (folder / f"{name}.csv").write_text(text)
    sources = find_splits(str(folder), Options(str(folder), model="any"), config="main")
    assert set(sources) == {"train", "validation", "extra"}
    assert (sources["validation"]()["text"], sources["train"]().features["label"].names) == (["c"], ["cold", "hot"])
    with pytest.raises(datasets.exceptions.DatasetGenerationError):
        sources["extra"]()


def test_training_rows_of_one_class_are_refused_by_that_class(tmp_path):
    features = Features(text=Value("string"), label=ClassLabel(names=["ant", "bee", "cat"]))
    DatasetDict(train=Dataset.from_dict({"text": list("abcd"), "label": [1] * 4}, features)).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match=r"at least two classes.* have only 'bee'"):
        tables(tmp_path)
