"""The default rule, window by window, on a made-up model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_pdd.selection.adaptive import AdaptiveRule
from hf_pdd.selection.selector import Selector

quick = settings(derandomize=True, max_examples=20, deadline=None, database=None)


def stats_of(rows, labels, difficulty, right=True):
    doubt = np.minimum(difficulty, 1)
    return {
        "row": rows,
        "position": np.arange(len(rows)),
        "label": labels[rows],
        "prediction": np.where(right, labels[rows], -1),
        "judged": np.ones(len(rows), bool),
        "loss": doubt,
        "confidence": 1 - doubt,
        "doubt": doubt,
        "difficulty": difficulty,
    }


def play(labels, difficulty, rounds, right=lambda number, rows: True, rule=None):
    """`difficulty(rows)` is what a pass shows. Return the selector, and each round's rows and weights."""
    rule = rule or AdaptiveRule()
    selector, order, played = Selector(rule, len(labels), labels.max() + 1, rounds), np.arange(len(labels)), []
    for number in range(1, rounds + 1):
        parts = []
        for step, rows in enumerate(np.array_split(order, -(-len(order) // 500))):
            window = selector.candidates(number, step, rows, np.zeros(len(rows), int))
            keep = rule.keep_probabilities(window)
            chosen, weights, _ = rule.sample(window, keep, int(np.ceil(keep.sum() - 1e-9)))
            hit = right(number, rows[chosen])
            selector.observe(stats_of(rows[chosen], labels, np.where(hit, difficulty(rows[chosen]), 1.4), hit))
            selector.close_window(rows)
            parts.append((rows[chosen], weights))
        played.append([np.concatenate(column) for column in zip(*parts, strict=True)])
        order = selector.decide(number, len(played[-1][0]))[1].rows
        selector.start_round()
    return selector, played


def mostly_easy(count, seed=0):
    return (np.random.default_rng(seed).beta(0.1, 4, count) + 1e-4).__getitem__


def window_of(selector, rows, processes=1):
    return selector.candidates(2, 0, rows, np.arange(len(rows)) % processes)


@quick
@given(st.integers(0, 99), st.lists(st.integers(1, 400), min_size=2, max_size=6))
def test_rounds_hold_every_class_with_sound_weights(seed, class_sizes):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    for rows, weights in play(labels, mostly_easy(len(labels), seed), 6)[1]:
        assert set(labels[rows]) == set(labels)
        assert 0.999 < weights.min() <= weights.max() < 1 / 0.03 + 1e-3
        assert set(np.flatnonzero(np.array(class_sizes)[labels] <= 12)) <= set(rows)


def test_rows_are_visited_in_step_with_their_difficulty_and_none_is_forgotten():
    kinds = np.random.default_rng(0).choice(3, 3000, p=[0.8, 0.15, 0.05])
    played = play(
        np.arange(3000) % 2, np.array([0.001, 0.15, 1.4])[kinds].__getitem__, 41, rule=AdaptiveRule(residue=0.05)
    )[1]
    visits = np.bincount(np.concatenate([rows for rows, _ in played[1:]]), minlength=3000)
    easy, middling, hard = (visits[kinds == kind] for kind in range(3))
    assert 1 <= easy.min() <= easy.max() < middling.min() <= middling.max() < hard.min()
    assert hard.min() == 40


def test_weights_make_up_for_the_dropped_rows():
    difficulty = mostly_easy(20_000)
    rows, weights = play(np.arange(20_000) % 4, difficulty, 3)[1][-1]
    assert len(rows) < 6000
    assert weights @ difficulty(rows) == pytest.approx(difficulty(np.arange(20_000)).sum(), rel=0.05)


def test_little_is_dropped_where_old_values_do_not_predict_new_ones():
    rng, fixed = np.random.default_rng(0), mostly_easy(6000)
    steady, shifting = (
        len(play(np.arange(6000) % 2, difficulty, 5)[1][-1][0])
        for difficulty in (fixed, lambda rows: fixed(rng.integers(6000, size=len(rows))))
    )
    assert shifting > 2.5 * steady


@quick
@given(st.integers(0, 99), st.lists(st.integers(20, 900), min_size=2, max_size=6))
def test_each_class_is_spread_evenly_over_a_round(seed, class_sizes):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    rows = np.arange(len(labels))
    selector = Selector(AdaptiveRule(), len(labels), len(class_sizes), 4)
    order = selector.close_round(1, stats_of(rows, labels, np.full(len(rows), 0.3)), len(rows))[1].rows
    so_far = np.eye(len(class_sizes))[labels[order]].cumsum(0)
    even = np.arange(1, len(so_far) + 1)[:, None] / len(so_far) * so_far[-1]
    assert np.abs(so_far - even).max() < len(class_sizes)


def test_a_rare_class_is_not_thinned():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1], [5000, 100]))
    common, rare = np.bincount(labels[play(labels, lambda rows: np.where(rows % 50, 1e-3, 1), 20)[1][-1][0]])
    assert common < 500
    assert rare == 100


def test_a_forgotten_class_comes_back():
    labels = np.arange(2000) % 2
    played = play(
        labels, lambda rows: np.where(rows % 101, 1e-3, 1), 20, lambda n, rows: (labels[rows] == 0) | (n < 6)
    )[1]
    before, after = (np.bincount(labels[played[index][0]]) for index in (4, -1))
    assert before[1] < 150
    assert after[1] == 1000
    assert after[0] < 150


def test_warm_up_rounds_keep_every_row():
    played = play(np.arange(2000) % 2, mostly_easy(2000), 4, rule=AdaptiveRule(warmup_rounds=3))[1]
    assert [len(rows) == 2000 for rows, _ in played] == [True, True, True, False]


def test_a_budget_keeps_the_mix_of_easy_and_hard_rows_and_sees_new_ones_first():
    rule, rows, difficulty = AdaptiveRule(), np.arange(40_000), np.tile([0.05, 0.05, 0.05, 0.6], 10_000)
    selector = Selector(rule, len(rows), 5, 4)
    selector.observe(stats_of(rows[100:], rows % 5, difficulty[100:]))
    selector.close_window(rows)
    keep = rule.keep_probabilities(window := window_of(selector, rows))
    free, held = (rule.sample(window, keep, count)[0] for count in (int(keep.sum()), 6000))
    assert len(free) > 1.5 * len(held) == 9000
    assert difficulty[held].mean() == pytest.approx(difficulty[free].mean(), abs=0.02)
    assert set(range(100)) <= set(held)


@quick
@given(st.integers(1, 4), st.integers(1, 100))
def test_each_process_gets_the_same_number_of_its_own_rows(processes, count):
    selector, rule = play(np.arange(600) % 2, mostly_easy(600), 2)[0], AdaptiveRule()
    window = window_of(selector, np.arange(400), processes)
    chosen = rule.sample(window, rule.keep_probabilities(window), count)[0]
    assert len(set(chosen)) == len(chosen)
    assert np.bincount(window.processes[chosen]).tolist() == [count] * processes


@pytest.mark.parametrize(
    ("easy", "right", "screened"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_unseen_rows_are_screened_only_where_many_would_be_dropped(easy, right, screened):
    rule, rows = AdaptiveRule(), np.arange(1000)
    selector = Selector(rule, 2000, 2, 1)
    selector.observe(stats_of(rows, rows % 2, mostly_easy(1000)(rows) if easy else np.full(1000, 0.5), right))
    selector.close_window(rows)
    window = window_of(selector, rows + 1000)
    assert set(rule.worth_screening(window, 1 / 3)) == {screened}
    assert set(rule.keep_probabilities(window)) == {1}
