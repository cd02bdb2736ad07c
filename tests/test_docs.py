"""The manual's Python examples run, and its links lead somewhere. Two pages need a Hub: see tests/publish."""

import json
import re

import pytest
import torch
from pages import ROOT, code_blocks
from PIL import Image
from toys import Net, arguments, blobs

from benchmarks.networks import SmallCNN
from hf_pdd.cli import main


def run_page(page, **given):
    names = {"__name__": __name__, **given}
    for language, code in code_blocks(page):
        if language == "python":
            exec(code, names)
    return names


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_existing_projects_page():
    history = run_page("docs/existing-projects.md")["trainer"].pdd_history
    assert history.datapoints < history.full_datapoints


def test_plain_loop_page():
    history = run_page("docs/plain-loop.md")["pdd"].history
    assert history.datapoints < history.full_datapoints / 1.5


def test_tasks_page(capsys):
    run_page("docs/tasks.md")
    assert capsys.readouterr().out.count("PDD round 6/6") == 4


def test_custom_rules_page():
    assert run_page("docs/custom-rules.md")["record"].datapoints == 50


def test_settings_page(tmp_path):
    names = run_page("docs/settings.md", model=Net(), args=arguments(tmp_path), train=blobs())
    assert names["trainer"].train().metrics["pdd_datapoints"] <= 0.25 * 600
    assert names["own_metric"].metric(predictions=[0, 1], references=[0, 0], labels=[0, 1]).tolist() == [0.5, 0]


def test_input_speed_page(tmp_path):
    data = {"images": torch.randint(256, (20, 3, 32, 32), dtype=torch.uint8), "labels": torch.arange(20) % 2}
    trainer = run_page("docs/input-speed.md", model=SmallCNN(), args=arguments(tmp_path), **data)["trainer"]
    assert trainer.train().metrics["pdd_rounds"] == 5


def test_recipes_page(tmp_path):
    import timm
    from transformers import pipeline

    for number in range(24):
        folder = tmp_path / "pets" / ["cat", "dog"][number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (10 * number, 0, 0)).save(folder / f"{number}.png")
    Image.new("RGB", (32, 32)).save("cat.png")
    main(["train", "cifar10", "--dataset", "pets", "--model", "test_resnet", "--num_train_epochs", "1"])
    assert run_page("docs/recipes.md", pipeline=pipeline, timm=timm)["RECIPE"].name == "glyphs"


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_page_with_python_is_run():
    tests = (ROOT / "tests/test_docs.py").read_text() + (ROOT / "tests/publish/test_publishing_docs.py").read_text()
    assert [page.name for page in PAGES if "```python" in page.read_text() and page.name not in tests] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_fine_tune_is_the_recorded_one():
    runs = map(json.loads, (ROOT / "benchmarks/results/rules.jsonl").read_text().splitlines())
    runs = [run for run in runs if (run["workload"], run["seed"]) == ("sst2_once", 2)]
    readme = (ROOT / "README.md").read_text()
    assert {run["method"] for run in runs} == {"full", "default", "control", "selective"}
    for run in runs:
        scores = f"{run['validation']['score']:.1f} | {run['test']['score']:.1f}"
        seconds = f"{run['wall_seconds']:,.0f} |" if run["idle"] else "— |"
        assert f"| {scores} | {run['datapoints']:,} | {run['screened']:,} | {seconds}" in readme
    seconds = {run["method"]: run["wall_seconds"] for run in runs}
    assert f"**{seconds['full'] / seconds['default']:.1f}× faster**" in readme


def table_rows(text):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", text))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_the_readmes_figures_are_the_results():
    results = (ROOT / "benchmarks/results/rules.md").read_text()
    rows = table_rows((ROOT / "README.md").read_text().partition("## Results")[2].partition("## Limits")[0])
    sections = dict(part.split("\n", 1) for part in results.split("\n## "))
    faster = {r["Workload"]: r["Faster"] for r in table_rows(sections["Wall-clock time"]) if r["Precision"] == "fp32"}
    assert len(rows) > 4
    for row in rows:
        section = sections[row["Workload"]]
        arms = {arm["Method"].partition(" (budget")[0]: arm for arm in table_rows(section)}
        ours = arms["PDD, default rule"]
        assert [cell.replace("−", "-") for cell in row.values()][1:] == [
            re.search(r"(\d+) epoch", section)[1],
            arms["Full run"]["Test"],
            ours["Both − full"],
            faster.get(row["Workload"], "—"),
            ours["Cheaper"],
            *(arms.get("Control", {}).get(column, "—") for column in ("Both − default", "Cheaper")),
        ]
