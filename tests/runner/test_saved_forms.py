"""However a file was saved, it gives the clean file's rows, or a message that names the cause."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hf_pdd.recipes import cifar10, text_classification
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from tiny_data import TINY, picture, write_bert, write_folders

from hf_pdd.data.folders import IMAGES
from hf_pdd.data.options import DataOptions
from hf_pdd.data.splits import load_splits
from hf_pdd.data.tables import read_table
from hf_pdd.runner import Settings, train
from hf_pdd.runner.run import prepare

ROWS = [(f"the café – {row}", str(row % 3)) for row in range(30)]


def lines(rows=ROWS, separator=",", header=("text", "label")):
    return "".join(separator.join(row) + "\n" for row in [*([header] if header else []), *rows])


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(path, column="text", media=None, **options):
    """All rows' inputs and labels, in their order."""
    splits = load_splits(DataOptions(path, **options), media)
    rows = [
        (split.name != "train", number, cell, splits.class_names[label])
        for split in (splits.train, splits.eval)
        for number, cell, label in zip(split.numbers, split.rows[column], split.labels, strict=True)
    ]
    return [row[2:] for row in sorted(rows)]


def workbook(*sheets, **layout):
    with pd.ExcelWriter(file := io.BytesIO()) as writer:
        for name in sheets:
            frame = pd.DataFrame(ROWS, columns=["text", "label"]).astype({"label": int})
            frame.to_excel(writer, sheet_name=name, index=False, **layout)
        pd.DataFrame().to_excel(writer, sheet_name="Empty")
    return file.getvalue()


OBJECTS = [{"text": text, "label": int(label)} for text, label in ROWS]
FORMS = {
    "cp1252.csv": lines().encode("cp1252"),
    "utf16.csv": lines().encode("utf-16"),
    "excel_unicode.txt": lines(separator="\t").replace("\n", "\r\n").encode("utf-16"),
    "old_mac.csv": lines().replace("\n", "\r"),
    "title_row.csv": "Ticket export,\n" + lines(),
    "titles.csv": "Ticket export, March\nAll teams\n\n" + lines(),
    "sep_line.csv": "sep=;\n" + lines(separator=";"),
    "spaced.csv": lines([(f'"{text}"', label) for text, label in ROWS], ", "),
    "joined.csv": lines(ROWS[:9]) + lines(ROWS[9:]),
    "floats.csv": lines([(text, label + ".0" * (row % 2)) for row, (text, label) in enumerate(ROWS)]),
    "with_index.csv": pd.DataFrame(OBJECTS).to_csv(),
    "tickets.csv.gz": gzip.compress(lines().encode()),
    "array.json": json.dumps(OBJECTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "by_column.json": pd.DataFrame(OBJECTS).to_json(),
    "utf16.jsonl": "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in OBJECTS).encode("utf-16"),
    "lists.json": json.dumps(pd.DataFrame(OBJECTS).to_dict("list")),
    "split.json": pd.DataFrame(OBJECTS).to_json(orient="split"),
    "index.json": pd.DataFrame(OBJECTS).to_json(orient="index"),
    "keys.jsonl": "\n".join(json.dumps(row).replace("text", "Text", row["label"]) for row in OBJECTS),
    "book.xlsx": workbook("Tickets"),
    "offset.XLSX": workbook("Tickets", startrow=3, startcol=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_it_reads_as_the_clean_file(name):
    assert read(put(name, FORMS[name])) == ROWS


cells = st.text("ab é\"',;|\t\n=0", max_size=8).map(lambda text: f"x{text}y")


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(cells, min_size=3, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_writes_is_read_back(texts, separator, quoting, ending, encoding):
    writer = csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=ending)
    writer.writerows([("Text", "LABEL"), *((text, "a") for text in texts)])
    path = Path(put("rows.csv", file.getvalue().encode(encoding)))
    assert read_table(path, DataOptions())["Text"].to_pylist() == texts


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never again, he said', 'a 5" agent'],
        ['"Never again', 'the end", he said'],
        ['"Never again', 'the end"'],
        ['"Fine" is not the word', '"Quoted whole"'],
    ],
)
def test_quotes_in_a_tsv_file_stay_as_typed(texts):
    rows = [*ROWS[:4], *((text, "1") for text in texts), *ROWS[4:]]
    assert read(put("rows.tsv", lines(rows, "\t"))) == rows
    pairs = lines([(label, "7", text, "other") for text, label in rows], "\t", ("Quality", "#1 ID", "#1 String", "#2"))
    assert read(put("mrpc.tsv", "\ufeff" + pairs), "#1 String", label_column="Quality") == rows


@pytest.mark.parametrize("text", ["Hello,\nplease send sizes 1,2 and 3, and items 0,1,2", "Thanks,\n1", 'a "b"'])
def test_valid_csv_is_not_taken_for_an_open_quote(text):
    rows = [(text, "1"), *ROWS]
    assert read(put("rows.csv", pd.DataFrame(rows, columns=["text", "label"]).to_csv(index=False))) == rows


def test_a_row_is_known_by_its_line():
    splits = load_splits(DataOptions(put("a.csv", 'Title\n\ntext,label\n"x\ny",a\n\nz,b\n'), eval_dataset="a.csv"))
    assert splits.train.sources(np.arange(2)) == ["a.csv:4", "a.csv:7"]


@pytest.mark.parametrize("advice", [{}, {"label_column": "0"}])
def test_a_missing_header_is_named_and_the_flag_keeps_every_split(advice):
    put("d/train.tsv", lines(ROWS[:20], "\t", None))
    put("d/dev.tsv", lines(ROWS[20:], "\t", None))
    with pytest.raises(ValueError, match=r"no header.*--columns text label"):
        read("d", **advice)
    assert read("d", columns=["text", "label"]) == ROWS
    assert load_splits(DataOptions("d", columns=["text", "label"])).eval.name == "validation"
    with pytest.raises(ValueError, match="--columns label text text2"):
        read(
            put("ag.csv", "".join(f'"{label}","title","{text}"\n' for text, label in ROWS).replace("title", "A b", 1))
        )


def test_several_sheets_need_a_choice():
    with pytest.raises(ValueError, match=r"sheets \['One', 'Two'\].*--sheet"):
        read(put("book.xlsx", workbook("One", "Two")))
    assert read("book.xlsx", sheet="Two") == ROWS


def test_sheets_arrays_and_files_named_after_splits_are_splits():
    put("splits.json", json.dumps({"train": OBJECTS[:20], "test": OBJECTS[20:]}))
    for first, test in (
        ("a/trainset.csv", "a/testset.csv"),
        ("b/train.csv", "b/test/test.csv"),
        ("c/train.csv", None),
    ):
        put(first, lines(ROWS[:20]))
        put(test or "c/test.json", lines(ROWS[20:]) if test else json.dumps(OBJECTS[20:]))
    pd.DataFrame({"vector": [1.5]}).to_parquet("c/embeddings.parquet")
    for name in ("splits.json", "a", "b", "c"):
        assert read(name) == ROWS and len(load_splits(DataOptions(name)).eval) == 10
    put("book.xlsx", workbook("train", "test"))
    assert load_splits(DataOptions("book.xlsx", sheet="train", eval_dataset="book.xlsx")).eval.name == "test"


def test_excels_quotes_in_a_tsv_file_enclose_cells():
    assert read(put("a.tsv", lines([('"a, b"', "1"), ('"say ""c"""', "1"), *ROWS], "\t")))[:2] == [
        ("a, b", "1"),
        ('say "c"', "1"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"), [("text\na\nb\nhello, c\nd\n", "line 4"), ("the a\nthe b\n", "--columns text")]
)
def test_a_table_of_one_column_loses_no_row(text, cause):
    with pytest.raises(ValueError, match=cause):
        read_table(Path(put("a.csv", text)), DataOptions())


@pytest.mark.parametrize("form", ["flags", "vectors", "printed"])
def test_several_labels_in_any_form(form):
    held = np.arange(40)[:, None] >> np.arange(3) & 1
    columns = {
        "flags": dict(zip("012", held.T, strict=True)),
        "vectors": {"labels": held.tolist()},
        "printed": {"labels": [np.flatnonzero(row).astype(str) for row in held]},
    }
    pd.DataFrame({"text": "a", **columns[form]}).to_csv("rows.csv", index=False)
    splits = load_splits(DataOptions("rows.csv", eval_dataset="rows.csv"), kind="multi_label")
    assert splits.class_names == ["0", "1", "2"]
    assert [ids[ids >= 0].tolist() for ids in splits.eval.labels] == [np.flatnonzero(row).tolist() for row in held]


@pytest.mark.parametrize(("kind", "sizes"), [("multi_label", "'fee' 20, 'card' 10"), ("token", "'card' 30, 'fee' 20")])
def test_a_label_that_a_row_repeats_counts_once_and_a_tag_each_time(kind, sizes):
    rows = [{"text": "a", "labels": labels} for labels in [["card", "fee", "Card", "card"], ["fee"]] * 10]
    pd.DataFrame(rows).to_json("rows.jsonl", orient="records", lines=True)
    assert sizes in load_splits(DataOptions("rows.jsonl", eval_dataset="rows.jsonl"), kind=kind).describe(["text"])


def test_whole_numbers_are_one_class_in_any_spelling():
    floats = [("no label", ""), *((text, f"{label}.0") for text, label in ROWS[:15])]
    put("shards/train-1.csv", lines(floats))
    put("shards/train-2.csv", lines(ROWS[15:], header=("Text", "Label")))
    put("splits/train.csv", lines(floats))
    put("splits/validation.csv", lines(ROWS[15:]))
    pd.DataFrame([*OBJECTS, {"text": "no label"}]).to_parquet("floats.parquet")
    assert read("shards") == read("splits") == read("floats.parquet") == ROWS


def relabelled(*labels, **options):
    rows = [(f"the {row}", f'"{labels[row % len(labels)]}"') for row in range(60)]
    return load_splits(DataOptions(put("rows.csv", lines(rows)), **options)).class_names


def test_spellings_are_merged_and_named(caplog):
    assert relabelled("billing", "billing", "BILLING", "card_lost", "Card lost", "card_lost") == [
        "billing",
        "card_lost",
    ]
    assert "'BILLING' as 'billing'" in caplog.text
    assert len(relabelled("billing", "BILLING", exact_labels=True)) == 2
    assert len(relabelled("a", "A", "C++", "C#", "1-2", "1_2")) == 6


def test_minus_one(caplog):
    assert relabelled(0, 1, 2, -1) == ["0", "1", "2"]
    assert caplog.text.count("that have no label") == 1
    assert len(relabelled(-1, "+1")) == 2 and len(relabelled(-1, 0, 1)) == 3 and len(relabelled(-2, -1, 0, 1)) == 4
    with pytest.raises(ValueError, match="--no_label=-1"):
        relabelled(*[0, 1] * 10, -1)
    assert relabelled(*[0, 1] * 10, -1, no_label="-1") == ["0", "1"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (
            [",".join(f"tag{t}" for t in range(6) if row >> t & 1) for row in range(1, 51)],
            "multi_label_classification",
        ),
        ([f"user{row}" for row in range(55)], "55 different values in 60 rows.*--label_column"),
        (["café", "cafe", "tea"], "only in accents"),
    ],
)
def test_what_may_not_be_classes_is_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        relabelled(*labels)
    assert len(relabelled(*labels, exact_labels=True)) == len(labels)


def test_ids_are_not_trained_on_as_text(tmp_path):
    put("rows.csv", lines([(str(row), str(row % 3)) for row in range(30)], header=("id", "label")))
    with pytest.raises(SystemExit, match=r"None of the columns .* holds text"):
        train(text_classification.RECIPE, ["--dataset", "rows.csv", "--model", str(write_bert(tmp_path / "bert"))])


NAMES = ["cat", "dog"]
LAYOUTS = {
    "meta_flat": ("train/{row}.png", "train/metadata.csv", "file_name,label", "{row}.png"),
    "meta_subfolders": ("train/batch_{half}/{row}.png", "train/metadata.jsonl", None, "batch_{half}/{row}.png"),
    "meta_root": ("images/{row}.png", "metadata.csv", "file_name,label", "images/{row}.png"),
    "kaggle_flat": ("train_images/{row}.png test_images/{row}.png", "train.csv", "image_id,label", "{row}.png"),
    "kaggle_flat2": ("train/{row}.png test/{row}.png", "train.csv", "image_id,label", "{row}.png"),
    "kaggle_stems": ("train/{row}.png test/{row}.png", "labels.csv", "id,breed", "{row}"),
    "doubled": ("seg_train/seg_train/{name}/{row}.png", None, None, None),
    "wrapped": ("pets/train/{name}/{row}.png", None, None, None),
    "tiny": ("train/{name}/images/{row}.png val/images/{row}.png", None, None, None),
}


@pytest.mark.parametrize("packed", [None, "zip", "gztar"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_get_their_own_labels(layout, packed):
    files, table, header, cell = LAYOUTS[layout]
    rows = [{"row": row, "half": row // 6, "name": NAMES[row % 2]} for row in range(12)]
    for path in (Path("d", pattern.format(**row)) for row in rows for pattern in files.split()):
        put(path, b"")
    if table:
        listed = [(cell.format(**row), row["name"]) for row in rows]
        objects = "\n".join(json.dumps({"file_name": file, "label": label}) for file, label in listed)
        put(f"d/{table}", lines(listed, header=header.split(",")) if header else objects)
        put("d/sample_submission.csv", lines([(file, "cat") for file, _ in listed], header=("id", "label")))

    found = read(shutil.make_archive("photos", packed, "d") if packed else "d", "__source__", IMAGES)

    assert sorted((int(Path(path).stem), name) for path, name in found) == [(r["row"], r["name"]) for r in rows]
    assert all(Path(path).is_file() and not Path(path).parent.name.startswith("test") for path, _ in found)


def test_split_folders_without_a_table_are_not_classes():
    write_folders(Path("d"), ["train_images", "test_images"], 4)
    with pytest.raises(ValueError, match="a table that lists them"):
        read("d", media=IMAGES)


def test_a_table_of_other_facts_leaves_class_folders_alone():
    for row in range(8):
        put(f"d/{NAMES[row % 2]}/{row}.png", b"")
    put("d/sizes.csv", lines([(f"{row}.png", str(row // 4)) for row in range(8)], header=("file", "width")))
    assert {name for _, name in read("d", "__source__", IMAGES)} == set(NAMES)


@pytest.mark.parametrize(
    ("dtype", "top", "refused"),
    [
        ("uint16", 4095, True),
        ("float32", 1, True),
        ("int32", 220, True),
        ("float32", 900, True),
        ("uint16", 6e4, False),
    ],
)
def test_deep_images_keep_their_contrast_or_are_refused(dtype, top, refused):
    for row in range(8):
        pixels = np.asarray(picture(2 * (row % 2), mode="L")) / 220 * top
        Image.fromarray(pixels.astype(dtype)).save(put(f"d/{NAMES[row % 2]}/{row}.tif", b""))
    chosen = Settings.from_argv(cifar10.RECIPE, [*TINY, "--dataset", "d"])
    if refused:
        with pytest.raises(ValueError, match=r"lose their contrast.*Convert them to 8 bits"):
            prepare(chosen)
    else:
        assert np.ptp(prepare(chosen).train.images.numpy()) > 180
