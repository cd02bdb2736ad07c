"""Real processes under `accelerate launch`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from toys import Net, Noisy, build, same_weights, scripted, sizes, trained

HERE = Path(__file__).parent
TASKS = ["single_label", "multi_label", "token", "segmentation"]


def launch(folder, processes, machines):
    trained(folder / "alone", scripted(range(64)), num_train_epochs=4, save_strategy="steps", save_steps=3)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--multi_gpu --num_processes {processes} --num_machines {machines} --main_process_port {port}"
    command = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), "--main_process_ip", "127.0.0.1"]
    script = [HERE / "on_each_process.py", folder, folder / "alone" / "checkpoint-3"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ACCELERATE_")}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(HERE.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    )
    with (folder / "log").open("w") as log:
        launched = [
            subprocess.Popen([*command, "--machine_rank", str(n), *script], env=environment, stdout=log, stderr=log)
            for n in range(machines)
        ]
        try:
            codes = [process.wait(timeout=600) for process in launched]
        finally:
            for process in launched:
                process.terminate()
    assert codes == [0] * machines, (folder / "log").read_text()[-6000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]


def rows_of(ranks, name, index):
    return [row for rank in ranks for batch in rank[name]["batches"][index] for row in batch]


def check_agreement(ranks):
    for name in ["tiny rounds", "own loader", "paper", "budget", "other size", "screened", *TASKS]:
        assert ranks[0][name]["processes"] == len(ranks)
        for key in ("steps", "weights", "history"):
            assert all(rank[name][key] == ranks[0][name][key] for rank in ranks), (name, key)


def check_rounds(ranks):
    history, padded = ranks[0]["tiny rounds"]["history"], 2 * len(ranks)
    assert [record["datapoints"] for record in history] == [120, 33, padded, 50]
    assert [sum(record["class_rows"]) for record in history] == [120, 33, 1, 50]
    for index, expected in enumerate([range(120), range(33), [4] * padded, range(50)]):
        assert sorted(rows_of(ranks, "tiny rounds", index)) == list(expected)
    guesses = [guess for rank in ranks for batch in rank["tiny rounds"]["predictions"][0] for guess in batch]
    truth = np.array(rows_of(ranks, "tiny rounds", 0)) % 3
    assert history[0]["scores"] == pytest.approx(f1_score(truth, guesses, average=None))
    assert ranks[0]["tiny rounds"]["rate"] == 0

    assert sorted(rows_of(ranks, "own loader", 1)) == list(range(33))
    steps = zip(*(rank["ordered"]["batches"][1] for rank in ranks), strict=True)
    assert [row for step in steps for batch in step for row in batch] == list(range(47, -1, -1))
    assert len(ranks[0]["paper"]["history"]) == 2
    assert sum(len(rows_of(ranks, "budget", index)) for index in range(4)) <= 0.3 * 480
    assert ranks[0]["zero weights"]["weights"] == ranks[0]["one round"]["weights"]
    # Both runs have one window a round.
    few_steps, many_steps = ranks[0]["collectives"]
    assert few_steps == many_steps > 0

    for rank in ranks:
        assert rank["clock"]["PDDTrainer"] == rank["clock"]["Trainer"]
        assert rank["clock"]["cost"] < 0.8
        assert rank["plain loop"]["engine"] == rank["plain loop"]["trainer"] == ranks[0]["plain loop"]["trainer"]
    screened = ranks[0]["screened"]["history"]
    assert [record["screened"] for record in screened[1:]] == [1200]
    assert 600 <= screened[-1]["datapoints"] < 700  # BatchNorm keeps half of a two-round run


def check_resume(ranks, folder):
    for task in [*TASKS, "screened"]:
        for resumed in ranks[0][f"{task} resumed"]:
            assert resumed["state"] == ranks[0][task]["state"], task
            assert resumed["history"] == ranks[0][task]["history"], task

    # From one process to several, and back.
    assert [record["datapoints"] for record in ranks[0]["other size"]["history"]] == [120, 64, 64, 64]
    assert len(set(rows_of(ranks, "other size", 0))) == 120 - 3 * 16
    assert ranks[0]["other size"]["rate"] == 0
    alone = build(folder / "back", model=Net(norm=True), data=Noisy(), num_train_epochs=4)
    alone.train(str(folder / "single_label" / "checkpoint-2"))
    assert (len(sizes(alone)), sum(alone.pdd_history[0].class_rows), sizes(alone)[0]) == (4, 120, 120)


@pytest.mark.parametrize(("processes", "machines"), [(2, 1), (3, 1), (2, 2)])
def test_processes(tmp_path, processes, machines):
    ranks = launch(tmp_path, processes, machines)
    check_agreement(ranks)
    check_rounds(ranks)
    check_resume(ranks, tmp_path)
    for name, (whole, resumed, share) in ranks[0].get("without classes", {}).items():
        assert whole == resumed == ranks[1]["without classes"][name][0] and share < 1, name
    assert ("without classes" in ranks[0]) == ((processes, machines) == (2, 1))
    if (processes, machines) == (2, 1):
        whole, resumed, widths = ranks[0]["padded text"]
        assert whole == resumed == ranks[1]["padded text"][0] and widths > 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_cuda_trains_and_resumes(tmp_path, precision):
    settings = {"use_cpu": False, precision: True, "full_determinism": True}
    whole = trained(tmp_path, model=Net(dropout=0.2), save_strategy="steps", save_steps=3, **settings)
    assert sum(sizes(whole)) < 600
    resumed = build(tmp_path / "resumed", model=Net(dropout=0.2), **settings)
    resumed.train(str(tmp_path / "checkpoint-9"))
    assert same_weights(resumed, whole)
