"""The benchmarks' own parts that a CPU can check."""

import re
import sys

import numpy as np
import pytest
from accelerate.state import AcceleratorState
from toys import blobs, sizes, trained

from benchmarks import gpu, input_speed
from benchmarks.peers import InfoBatch, OrderDP, SelectiveBackprop
from hf_pdd import PDDConfig


@pytest.fixture
def page_of(tmp_path, monkeypatch):
    """Runs a benchmark as `python -m` would, and gives its page."""

    def run(module, *flags):
        monkeypatch.setattr(sys.modules["__main__"], "__spec__", module.__spec__, raising=False)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
        monkeypatch.setattr(sys, "argv", ["", *flags, "--out", str(tmp_path / "page.md")])
        module.main()
        return (tmp_path / "page.md").read_text()

    return run


def test_the_gpu_benchmark_has_a_small_form(page_of):
    page = page_of(gpu, "--small")
    AcceleratorState._reset_state(reset_partial_state=True)
    assert len(re.findall(r"^\| (BERT|ViT|ResNet).*( +\| \d+\.\d\d *){3}", page, re.MULTILINE)) == 3
    assert "JPEGs from the cache" in page and "| Control" in page


def test_the_input_benchmark_times_every_path(page_of):
    page = page_of(input_speed, "--images", "24", "--repeats", "1")
    assert len(re.findall(r"\| \d+\.\d\d× ", page)) == 7


@pytest.mark.parametrize(("rounds", "whole"), [(20, [1, 18, 19, 20]), (10, [1, 9, 10])])
def test_infobatch_closes_on_all_rows(tmp_path, rounds, whole):
    used = sizes(trained(tmp_path, PDDConfig(rule=InfoBatch()), num_train_epochs=rounds))
    assert [number for number, size in enumerate(used, 1) if size == 120] == whole


def test_orderdp_scores_an_unseen_row_three():
    chosen = OrderDP(1, 0.5).choose(np.array([5, np.nan, 1, 2]), np.random.default_rng(0))
    assert chosen.rows.tolist() == [0, 1]


def test_selective_backprop_screens_all_and_trains_on_half(tmp_path):
    history = trained(tmp_path, PDDConfig(rule=SelectiveBackprop(), screen=True), data=blobs(1024)).pdd_history
    assert history[-1].screened == 1024 and history[-1].datapoints == pytest.approx(512, abs=32)
