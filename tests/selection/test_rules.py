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
from hf_pdd.selection.budget import affordable, allowance
from hf_pdd.selection.groups import intraclass_correlations, ranks_within
from hf_pdd.selection.paper import PaperRule, residue_size
from hf_pdd.selection.scores import class_scores
from hf_pdd.selection.selector import Selector
from hf_pdd.selection.tally import CellTally, LabelTally

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def play(rule, labels, right, rounds):
    """Run `rule` on a model that gets `right(round, rows)` right. Return each round's record and next selection."""
    selector, rows, played = Selector(rule, len(labels), labels.max() + 1, rounds), np.arange(len(labels)), []
    for number in range(1, rounds + 1):
        hit = np.broadcast_to(right(number, rows), rows.shape)
        doubts = np.where(hit, 0.0, 0.5)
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
    counts = LabelTally(labels, predictions, predictions).counts(np.ones(rows, bool), classes)
    expected = precision_recall_fscore_support(
        labels, predictions, labels=range(classes), average=None, zero_division=0
    )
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


@quick
@given(st.integers(0, 99))
def test_sparse_cells_match_a_dense_table(seed):
    rng, tally, dense = np.random.default_rng(seed), CellTally.empty(20, 4), np.zeros((20, 4, 3), int)
    for _ in range(12):
        rows = rng.permutation(20)[: rng.integers(1, 9)]
        dense[rows] = rng.integers(3, size=(len(rows), 4, 3)) * (rng.random((len(rows), 4, 1)) < 0.4)
        at = np.nonzero(dense[rows].any(2))
        cells = np.column_stack([*at, dense[rows][at]]).astype(np.int32)
        tally.update({"row": rows, "position": np.arange(len(rows)), "cells": cells}, np.arange(len(rows)))
        asked = rng.permutation(20)[:7]
        assert tally.counts(asked, 4).tolist() == dense[asked].sum(0).tolist()
    copy = CellTally.empty(20, 4)
    copy.load_state_dict(tally.state_dict())
    assert np.array_equal(copy.members(), np.nonzero(dense[..., 0] + dense[..., 2]))


@quick
@given(st.lists(st.sampled_from([0, 1, 255, 256, 70_000])))
def test_ranks_within_groups(groups):
    assert ranks_within(np.array(groups, int)).tolist() == [groups[:i].count(group) for i, group in enumerate(groups)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("tags", [0, 8])
def test_one_class_with_a_length_of_its_own_is_found_among_many(seed, tags):
    rng = np.random.default_rng(seed)
    labels = np.arange(2000) % 20
    held = np.column_stack([np.eye(20, dtype=bool)[labels], rng.random((2000, tags)) < 0.3])
    lengths = rng.integers(100, 130, 2000).astype(np.uint8)
    assert abs(intraclass_correlations(lengths, np.nonzero(held))).max() < 0.03
    lengths[labels == 3] = 255
    found = intraclass_correlations(lengths, np.nonzero(held))
    assert found[3] > 0.95 and abs(np.delete(found, 3)).max() < 0.03


@quick
@given(st.lists(st.tuples(st.sampled_from([1, 2, 255]), st.sampled_from([0, 1, 700])), max_size=30))
def test_intraclass_correlations_are_finite_and_at_most_one(entries):
    groups, classes = np.array(entries, np.int32).reshape(-1, 2).T
    found = intraclass_correlations(groups.astype(np.uint8), (np.arange(len(classes)), classes))
    assert np.isfinite(found).all() and (found <= 1).all()


@quick
@given(st.floats(0.01, 1), st.integers(1, 50), st.integers(200, 5000), st.sampled_from([1, 2, 6]))
def test_allowances_never_exceed_the_budget(budget, rounds, size, unit):
    left = max(unit, int(budget * rounds * size))
    for index in range(rounds):
        most = affordable(allowance(left, rounds - index, size, index == 0), left, 12 * unit, unit, index == 0)
        assert unit * (index == 0) <= most <= left
        assert most % unit == 0
        left -= most
    assert left < unit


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
        ({"screen": "yes"}, "screen must be"),
        ({"rule": "paper", "screen": True}, "never screens"),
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
    with pytest.raises(ValueError, match="version 3"):
        History.from_json(text.replace('"version": 2', '"version": 3'))


def test_selection_loads_without_torch():
    code = "import sys, hf_pdd.selection.selector; from hf_pdd import PDDConfig, Rule; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(loaded)
