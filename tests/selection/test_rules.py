"""The rules and the selector, without torch."""

import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from hf_pdd import History, PDDConfig, RoundRecord, Rule, Selection
from hf_pdd.selection.adaptive import AdaptiveRule
from hf_pdd.selection.budget import allowance
from hf_pdd.selection.groups import ranks_within
from hf_pdd.selection.paper import PaperRule, residue_size
from hf_pdd.selection.scores import class_scores
from hf_pdd.selection.selector import Selector
from hf_pdd.selection.tally import LabelTally

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def play(rule, labels, right, rounds, doubt=None):
    """Run `rule` on a model that gets `right(round, rows)` right. Return each round's record and next selection."""
    selector, rows, played = Selector(rule, len(labels), labels.max() + 1, rounds), np.arange(len(labels)), []
    for number in range(1, rounds + 1):
        hit = np.broadcast_to(right(number, rows), rows.shape)
        doubts = np.where(hit, 0.0, 0.5) if doubt is None else doubt[rows]
        readings = {
            "row": rows,
            "position": np.arange(len(rows)),
            "label": labels[rows],
            "prediction": np.where(hit, labels[rows], -1),
            "judged": np.ones(len(rows), bool),
            "loss": doubts,
            "confidence": 1 - doubts,
            "doubt": doubts,
        }
        played.append(selector.close_round(number, readings, len(rows)))
        rows = played[-1][1].rows
        if not len(rows):
            break
    return played


@quick
@given(st.integers(0, 99), st.integers(1, 200), st.integers(2, 12))
def test_scores_are_scikit_learns(seed, rows, classes):
    labels, predictions = np.random.default_rng(seed).integers(classes, size=(2, rows))
    counts = LabelTally(labels, predictions).counts(np.ones(rows, bool), classes)
    expected = precision_recall_fscore_support(labels, predictions, labels=range(classes), zero_division=0)
    for metric, values in zip(["precision", "recall", "f1"], expected, strict=False):
        assert class_scores(counts, metric) == pytest.approx(values)


def test_residue_rounds_down_but_keeps_a_row():
    assert residue_size(np.array([0, 1, 9, 19, 5419]), 0.1).tolist() == [0, 1, 1, 1, 541]
    assert residue_size(np.array([100]), 0.29).tolist() == [29]
    assert residue_size(np.array([100]), 0).tolist() == [0]


@quick
@given(st.lists(st.integers(2, 300), min_size=2, max_size=6), st.floats(0, 1), st.integers(0, 3))
def test_learned_classes_keep_their_residue_after_warm_up(class_sizes, residue, warmup):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    played = play(PaperRule(residue=residue, warmup_rounds=warmup), labels, lambda _, rows: labels[rows] > 0, 6)
    thinned = [class_sizes[0], *residue_size(np.array(class_sizes[1:]), residue)]
    for record, selection in played:
        kept = np.bincount(labels[selection.rows], minlength=len(class_sizes)).tolist()
        assert kept == (thinned if record.round > warmup else class_sizes)


@pytest.mark.parametrize(("swapout", "changes"), [(0, "-----"), (1, "xxxxx"), (2, "-x-x-"), (3, "--x--")])
def test_swapout(swapout, changes):
    labels = np.arange(2000) % 2
    played = play(PaperRule(swapout_rounds=swapout, warmup_rounds=0), labels, lambda _, rows: labels[rows] == 1, 6)
    kept = [set(selection.rows) for _, selection in played]
    assert "".join("-x"[kept[i] != kept[i + 1]] for i in range(5)) == changes


def test_a_dropped_class_stays_dropped_and_the_last_to_pass_stops_the_run():
    labels = np.arange(300) % 3
    played = play(PaperRule(residue=0, warmup_rounds=0), labels, lambda number, rows: labels[rows] == number - 1, 9)
    assert [(r.datapoints, r.learned_classes) for r, _ in played] == [(300, [0]), (200, [0, 1]), (100, [0, 1, 2])]


def test_a_score_equal_to_the_threshold_does_not_pass():
    assert len(play(PaperRule(threshold=1, warmup_rounds=0), np.arange(20) % 2, lambda *_: True, 3)) == 3


def test_a_budget_keeps_the_mix_of_easy_and_hard_rows_and_sees_new_ones_first():
    rows, doubts = np.arange(40_000), np.tile([0.05, 0.05, 0.05, 0.6], 10_000)
    readings = {"row": rows, "position": rows, "label": rows % 5, "prediction": rows % 5, "judged": rows >= 100}
    readings |= {"loss": doubts, "confidence": 1 - doubts, "doubt": doubts}

    def selected(share):
        selector = Selector(AdaptiveRule(), len(rows), 5, 4)
        selector.observe(readings)
        return selector.decide(1, rows, readings["judged"], len(rows), share)[1].rows

    free, held = selected(None), selected(0.15)
    assert len(free) > 2 * len(held)
    assert len(held) == pytest.approx(6000, rel=0.05)
    assert doubts[held].mean() == pytest.approx(doubts[free].mean(), abs=0.02)
    assert set(range(100)) <= set(held)


@quick
@given(st.integers(0, 99), st.lists(st.integers(1, 400), min_size=2, max_size=6))
def test_adaptive_rounds_hold_every_class_with_sound_weights(seed, class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    doubt = np.random.default_rng(seed).beta(0.1, 2, len(labels))
    for _, selection in play(AdaptiveRule(), labels, lambda *_: True, 8, doubt):
        assert set(labels[selection.rows]) == set(labels)
        assert 0.999 < selection.weights.min() <= selection.weights.max() < 1 / 0.03 + 1e-3
        small = np.flatnonzero(np.array(class_sizes)[labels] <= 16)
        assert set(small) <= set(selection.rows)


def test_adaptive_visits_rows_as_often_as_they_are_doubted_and_forgets_none():
    labels, doubt = np.arange(3000) % 2, np.repeat([0.0, 0.25, 0.9], 1000)
    played = play(AdaptiveRule(residue=0.05), labels, lambda *_: True, 41, doubt)[:-1]
    easy, middling, hard = np.bincount(np.concatenate([s.rows for _, s in played]), minlength=3000).reshape(3, -1)
    assert 1 <= easy.min() <= easy.max() < middling.min() <= middling.max() < hard.min()
    assert hard.min() == 40


@quick
@given(st.integers(0, 99), st.lists(st.integers(20, 900), min_size=2, max_size=6))
def test_adaptive_spreads_each_class_evenly_over_a_round(seed, class_sizes):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    for _, selection in play(AdaptiveRule(), labels, lambda *_: True, 4, np.full(len(labels), 0.3)):
        so_far = np.eye(len(class_sizes))[labels[selection.rows]].cumsum(0)
        even = np.arange(1, len(so_far) + 1)[:, None] / len(so_far) * so_far[-1]
        assert np.abs(so_far - even).max() < len(class_sizes)


@quick
@given(st.lists(st.sampled_from([0, 1, 255, 256, 70_000])))
def test_ranks_within_groups(groups):
    assert ranks_within(np.array(groups, int)).tolist() == [groups[:i].count(group) for i, group in enumerate(groups)]


def test_a_rare_class_is_not_thinned():
    labels = np.repeat([0, 1], [5000, 100])
    last = play(AdaptiveRule(), labels, lambda *_: True, 20)[-1][0]
    assert last.class_rows[0] < 500
    assert last.class_rows[1] == 100


def test_a_forgotten_class_comes_back():
    labels = np.arange(2000) % 2
    played = play(AdaptiveRule(), labels, lambda number, rows: (labels[rows] == 0) | (number < 6), 20)
    assert played[4][0].class_rows[1] < 150
    assert played[-1][0].class_rows[1] == 1000
    assert played[-1][0].class_rows[0] < 150
    assert played[-1][0].learned_classes == [0]


@quick
@given(st.floats(0.01, 1), st.integers(1, 50), st.integers(200, 5000), st.sampled_from([1, 2, 6]))
def test_allowances_never_exceed_the_budget(budget, rounds, size, unit):
    left = max(unit, int(budget * rounds * size))
    for index in range(rounds):
        most, last = allowance(left, rounds - index, size, index == 0, unit)
        assert unit <= most <= left
        assert most % unit == 0
        left -= min(most, size)
        if last:
            break
    assert last


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (np.arange(3), "Return an hf_pdd.Selection"),
        (Selection(np.ones(4, bool)), "flatnonzero"),
        (Selection(np.array([4])), "below 4"),
        (Selection(np.array([1, 1])), "twice"),
        (Selection(np.array([1]), np.array([np.nan])), "finite weight"),
    ],
)
def test_a_rules_mistakes_are_named(selection, message):
    rule = type("Mine", (Rule,), {"select": lambda self, seen: selection})()
    with pytest.raises((TypeError, ValueError), match=message):
        play(rule, np.arange(4) % 2, lambda *_: True, 1)


@pytest.mark.parametrize(
    ("given_", "message"),
    [
        ({"rule": "adaptiv"}, "rule must be"),
        ({"rule": PaperRule}, "an instance"),
        ({"threshold": 85}, "from 0 to 1"),
        ({"threshold": "0.9"}, "from 0 to 1"),
        ({"residue": float("nan")}, "from 0 to 1"),
        ({"warmup_rounds": 0.5}, "whole number"),
        ({"budget": 0}, "above 0"),
        ({"swapout_rounds": 1}, "'adaptive' ignores swapout_rounds"),
        ({"rule": "none", "threshold": 0.9}, "'none' ignores threshold"),
        ({"rule": PaperRule(), "residue": 0.2}, "ignores residue"),
        ({"rule": "paper", "budget": 0.5}, "Remove budget"),
        ({"metric": "accuracy"}, "metric must be"),
        ({"task": "ner"}, "task must be"),
    ],
)
def test_bad_settings_are_named(given_, message):
    with pytest.raises(ValueError, match=message):
        PDDConfig(**given_)


def test_paper_defaults():
    config = PDDConfig.paper(threshold=0.95)
    assert config.build_rule() == PaperRule(threshold=0.95, residue=0.1, swapout_rounds=1, warmup_rounds=5)
    assert PDDConfig(rule="paper").build_rule().threshold == 0.85


def test_settings_share_no_name_with_training_arguments():
    from transformers import TrainingArguments

    assert not {f.name for f in fields(PDDConfig)} & {f.name for f in fields(TrainingArguments)}


def test_a_history_of_another_version_is_refused():
    text = History(records=[RoundRecord(1, 5, [0.5], [], [5], 0.1)]).to_json()
    assert History.from_json(text)[0].datapoints == 5
    with pytest.raises(ValueError, match="version 2"):
        History.from_json(text.replace('"version": 1', '"version": 2'))


def test_selection_loads_without_torch():
    code = "import sys, hf_pdd.selection.selector; from hf_pdd import PDDConfig, Rule; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(loaded)
