import json
import subprocess
import sys

import numpy as np
import pytest
from small_runs import history_of, trained

from hf_pdd import History, PDDConfig
from hf_pdd.cli import main
from hf_pdd.report import figures
from hf_pdd.report.thresholds import Estimate, replay
from hf_pdd.selection.paper import PaperRule

SCORES = [[0.9, 0.5, 0.0], [0.6, 0.8, 0.0], [0.6, 0.9, 0.0], [0.9, 0.9, 0.0]]
SIZES = [100, 50, 0]
KEPT = [[100, 50, 0], [40, 50, 0], [20, 50, 0], [20, 10, 0]]


def report(capsys, *words):
    main(["report", *map(str, words)])
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        # The first class stays dropped although its score falls; 0.8 is not above 0.8.
        (PaperRule(0.8, warmup_rounds=0), Estimate(150 + 60 + 60, 3, 2, True)),
        (PaperRule(0.7, warmup_rounds=1), Estimate(150 + 150 + 105 + 105, 4, 2, True)),
        (PaperRule(0.95, warmup_rounds=0), Estimate(600, 4, 0, False)),
    ],
)
def test_replay(rule, expected):
    assert replay(history_of(SCORES, SIZES), rule) == expected


def test_replaying_a_run_of_the_papers_rule_gives_its_real_cost(tmp_path, capsys):
    config = PDDConfig.paper(threshold=0.6, warmup_rounds=0, residue=0.25)
    history = trained(tmp_path, num_train_epochs=20, trainer_kwargs={"pdd_config": config}).pdd_history
    assert 0 < history[-1].datapoints < history.round_datapoints
    lines = report(capsys, tmp_path, "--no_figures", "--thresholds", 0.6)
    assert any(line.startswith(f"0.6 {history.datapoints} ") for line in lines)


def test_report_of_an_unfinished_run(tmp_path, capsys):
    history_of(SCORES, SIZES, KEPT, ["cat\x1b[2J", "$\\dog$", "none"], planned_rounds=10).save(tmp_path)
    lines = report(capsys, tmp_path, "--warmup_rounds", 0)
    assert "340 datapoints in 4 rounds, against 600 in a full run up to the same round (56.7%, 1.76× fewer)" in lines
    assert "cat [2J 0.90 0.60 0.60 0.90 45%" in lines
    assert "0.8 270 55% 2/2 round 3" in lines
    assert len(list(tmp_path.glob("figures/*.png"))) == 3


def test_runs_are_compared(tmp_path, capsys):
    history_of(SCORES, SIZES).save(tmp_path / "full")
    history_of(SCORES, SIZES, KEPT, rule="adaptive").save(tmp_path / "pdd")
    History().save(tmp_path / "new")
    (tmp_path / "pdd" / "all_results.json").write_text(json.dumps({"eval_accuracy": 0.75}))
    lines = report(capsys, *(tmp_path / name for name in ("full", "pdd", "new")), "--figures_dir", tmp_path / "out")
    rows = [line.split(" ", 1)[1] for line in lines if line.endswith(("% -", "0.7500"))]
    assert rows[-3:] == ["none 4 600 100.0% -", "adaptive 4 340 56.7% 0.7500", "(unfinished) custom 0 0 0.0% -"]
    assert len(list(tmp_path.glob("out/*/*.png"))) == 6 and (tmp_path / "out" / "comparison.png").is_file()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no pdd_history.json"),
        ('{"version": 99}', "Upgrade"),
        ("{", "damaged"),
        ('{"version": 1}', "damaged"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "pdd_history.json").write_text(content)
    with pytest.raises(SystemExit, match=message) as error:
        main(["report", str(tmp_path)])
    assert str(tmp_path) in str(error.value)


def test_a_folder_of_runs_points_to_one_of_them(tmp_path):
    history_of(SCORES, SIZES).save(tmp_path / "pdd-0")
    with pytest.raises(SystemExit, match=f"such as {tmp_path / 'pdd-0'}"):
        main(["report", str(tmp_path)])


def test_the_map_puts_the_hardest_class_first_and_marks_its_thinning():
    history = history_of([*SCORES[:3], [0.95, 0.9, 0]], SIZES, KEPT)
    axes = figures.scores_figure(history).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["class 1", "class 0"]
    np.testing.assert_array_equal(axes.images[0].get_array(), [[0.5, 0.8, 0.9, 0.9], [0.9, 0.6, 0.6, 0.95]])
    assert axes.collections[0].get_offsets().tolist() == [[4, 1], [2, 2]]
    assert [bar.get_width() for bar in figures.share_figure(history).axes[0].patches] == pytest.approx([0.8, 0.45])


def test_the_report_loads_no_heavy_library(tmp_path):
    history_of(SCORES, SIZES).save(tmp_path)
    script = (
        "import sys; from hf_pdd.cli import main; main(sys.argv[1:]); "
        "sys.exit(sorted({'torch', 'transformers', 'huggingface_hub', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script, "report", tmp_path, "--no_figures"], check=True)
