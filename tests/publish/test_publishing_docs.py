"""The examples on the publishing and report pages, run in order."""

import shlex

from pages import code_blocks
from small_runs import TOKENIZER, text_model, text_rows

from hf_pdd.cli import main


def run_page(name, commands):
    """Run the page's Python blocks, and those of its shell lines that start with `commands`."""
    given = {"model": text_model(), "tokenizer": TOKENIZER, "train": text_rows(), "test": text_rows()}
    for language, code in code_blocks(f"docs/{name}"):
        if language == "python":
            exec(code, given)
        elif code.startswith(commands):
            main(shlex.split(code)[1:])


def test_publishing_page(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("publishing.md", "hf-pdd push")
    assert "last-checkpoint/pdd_state.npz" in hub.repos["alice/pets"].files
    assert hub.repos["your-name/pets"].private


def test_reports_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page("reports.md", "hf-pdd report runs/probe")
    assert "up to round 10 (residue=0.1, warmup_rounds=2)" in capsys.readouterr().out
