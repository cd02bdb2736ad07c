"""A run removes or replaces only what a run wrote, whenever it is killed."""

import os
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from hf_pdd.recipes import cifar10
from tiny_data import TINY, read_json

from hf_pdd.publish import folder
from hf_pdd.report import figures
from hf_pdd.runner import Run, Settings, train
from hf_pdd.runner.run import prepare


def flags(photos, *more):
    return [
        *TINY,
        "--dataset",
        str(photos),
        "--output_dir",
        "out",
        "--max_steps",
        "2",
        "--save_strategy",
        "steps",
        *more,
    ]


def contents(root="out"):
    files = (path for path in Path(root).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def put(name, text="mine"):
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text(text)


@pytest.mark.parametrize("name", ["checkpoint-1000/notes.txt", "checkpoint-best-v2/a", "config.json", "settings.yaml"])
@pytest.mark.parametrize("more", [[], ["--overwrite_output_dir"]])
def test_a_users_file_under_a_runs_name_stops_it(photos, name, more):
    put(name)
    with pytest.raises(SystemExit, match=f"holds {name.split('/')[0]}, which no recipe wrote"):
        train(cifar10.RECIPE, flags(photos, *more))
    assert contents() == {name: b"mine"}


def test_a_finished_run_survives_every_mistake(photos):
    train(cifar10.RECIPE, flags(photos))
    before = contents()
    for more, message in [
        (["--resume_from_checkpoint", "out/checkpoint-2"], "holds a finished run"),
        (["--resume_from_checkpoint", "out/checkpiont-2", "--overwrite_output_dir"], "not a whole checkpoint"),
        (["--budget", "0.001", "--overwrite_output_dir"], "Raise the budget"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(cifar10.RECIPE, flags(photos, *more))
        assert contents() == before
    shutil.copytree("out/checkpoint-2", "out/checkpoint-1000")
    with pytest.raises(SystemExit, match="checkpoint-1000, which no recipe wrote"):
        train(cifar10.RECIPE, flags(photos, "--overwrite_output_dir"))


def test_a_second_run_on_the_folder_is_refused(photos):
    first, early = (Run(Settings.from_argv(cifar10.RECIPE, flags(photos))) for _ in range(2))
    refusals = []

    def meanwhile(*args):
        for second in (early.train, lambda: Run(Settings.from_argv(cifar10.RECIPE, flags(photos)))):
            with pytest.raises(FileExistsError, match="Another run is using out") as refusal:
                second()
            refusals.append(refusal)

    with first.trainer.model.register_forward_pre_hook(meanwhile):
        first.train()
    assert refusals
    with pytest.raises(FileExistsError, match="holds a finished run"):
        early.train()


def test_a_folder_without_a_ledger_resumes_and_damaged_settings_are_named(photos):
    train(cifar10.RECIPE, flags(photos))
    for name in (".pdd_run.json", "all_results.json"):
        Path("out", name).unlink()
    assert train(cifar10.RECIPE, flags(photos))["resumed"]
    Path("out/all_results.json").unlink()
    put("settings.yaml", "")
    with pytest.raises(SystemExit, match=r"settings\.yaml is damaged"):
        train(cifar10.RECIPE, flags(photos))


class Snapshots:
    """Copies the folder before each change to it. Each copy is what a kill at that moment would have left."""

    active = None

    def __init__(self):
        self.states = []

    def __enter__(self):
        Snapshots.active = self
        return self.states

    def __exit__(self, *args):
        Snapshots.active = None

    @staticmethod
    def audit(event, args):
        self = Snapshots.active
        if self is None:
            return
        writes = event == "open" and isinstance(args[2], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            Snapshots.active = None
            state = contents()
            if state not in self.states:
                self.states.append(state)
            Snapshots.active = self


sys.addaudithook(Snapshots.audit)


@pytest.mark.parametrize("replacing", [False, True])
def test_after_a_kill_at_any_file_operation_the_same_command_finishes(photos, monkeypatch, replacing):
    monkeypatch.setattr(figures, "draw_run", lambda *_: [])  # most of a tiny run's time
    monkeypatch.setattr(figures, "draw_confusions", lambda *_: None)
    mine = {"notes.txt": b"mine", "data/rows.csv": b"1,2", **({"README.md": b"My card."} if replacing else {})}
    if replacing:
        train(cifar10.RECIPE, flags(photos, "--seed", "7", "--max_steps", "3"))
    for name, data in mine.items():
        put(name, data.decode())
    older = contents()
    more = ["--overwrite_output_dir"] if replacing else ["--save_steps", "1", "--save_total_limit", "1"]
    settings = Settings.from_argv(cifar10.RECIPE, flags(photos, "--eval_strategy", "no", *more))
    workload = prepare(settings)
    with Snapshots() as states:
        Run(settings, workload).train()
    whole = contents()
    assert len(states) > 20

    # A kill in mid-write, too: the files that appeared between two operations, cut short.
    for before, after in pairwise(list(states)):
        if written := {n: d[: len(d) // 2] for n, d in after.items() if n not in before and d not in before.values()}:
            states.append(after | written)
    for state in states:
        if replacing and "all_results.json" not in state:
            for name in ("model.safetensors", "all_results.json", "settings.yaml", ".pdd_files.json"):
                assert state[f".pdd_replaced/{name}"] == older[name]
        shutil.rmtree("out")
        for name, data in state.items():
            put(name)
            Path("out", name).write_bytes(data)
        if folder.Manifest.load(Path("out")).files:  # then a push would send these
            sent = folder.run_files(Path("out"))
            names = [name for name in ("model.safetensors", "settings.yaml", "pdd_history.json") if name in sent]
            assert any(all(state[name] == run.get(name) for name in names) for run in (older, whole))
        if replacing or "all_results.json" not in state:  # which is written last
            Run(settings, workload).train()
        ended = contents()
        assert ended["model.safetensors"] == whole["model.safetensors"]
        assert b"What PDD did" in ended["README.generated.md" if replacing else "README.md"]
        assert not Path("out/.pdd_replaced").exists()
        assert mine.items() <= ended.items()
        assert read_json(Path("out/all_results.json"))["steps"] == 2
