"""From a large CSV file to the first step, and `hf-pdd predict` beside a batched `pipeline`. Linux only.

DATA is as for benchmarks.rules. Run it on an otherwise idle machine.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from hf_pdd.report import tables

from .markdown import parser_for, write_page
from .workload import MINILM

FIRST_STEP = """
import os, resource, sys, time
from pathlib import Path
from hf_pdd.recipes.text_classification import RECIPE
from hf_pdd.runner import Run, Settings
from transformers import TrainerCallback
run = Run(Settings.from_argv(RECIPE, sys.argv[1:]))
class Stop(TrainerCallback):
    def on_step_begin(self, args, *_, **__):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        Path(args.output_dir + ".start").write_text(f"{time.time()} {peak / 2**20}")
    def on_step_end(self, *_, **__):
        os._exit(0)
run.trainer.add_callback(Stop)
run.train()
"""
PIPELINE = """
import sys, pandas, transformers
texts = pandas.read_csv(sys.argv[2])["text"].tolist()
answers = transformers.pipeline("text-classification", sys.argv[1])(texts, batch_size=64, truncation=True)
pandas.DataFrame(answers).to_csv()
"""


def timed(*words: object) -> tuple[float, float]:
    """Seconds and peak GiB of a Python process, its start included."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The process failed: {words}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main() -> None:
    parser = parser_for(__doc__, "tables_speed")
    parser.add_argument("data", type=Path, metavar="DATA")
    options, starts = parser.parse_args(), []
    banking = options.data / "banking77"
    with tempfile.TemporaryDirectory() as name:
        file, run = Path(name, "rows.csv"), Path(name, "run")
        flags = "--model", MINILM, "--dataset", file, "--output_dir"
        for rows in (10_000, 100_000, 1_000_000):
            table = pd.read_csv(banking / "train.csv").sample(rows, replace=True, random_state=0, ignore_index=True)
            table.assign(text=table["text"] + " " + table.index.astype(str)).to_csv(file, index=False)
            launched = time.time()
            seconds, memory = timed("-c", FIRST_STEP, *flags, Path(name, str(rows)))
            began, before = map(float, Path(name, f"{rows}.start").read_text().split())
            size = file.stat().st_size / 1e6
            times = f"{began - launched:.1f}", f"{seconds:.1f}"
            starts.append([f"{rows:,}", f"{size:.0f}", *times, f"{before:.2f}", f"{memory:.2f}"])
        table[:5000].to_csv(file, index=False)
        timed(
            "-m", "hf_pdd.cli", "train", "text_classification", *flags, run, "--max_steps", 1, "--max_eval_samples", 8
        )
        ours = timed("-m", "hf_pdd.cli", "predict", run, banking / "test.csv")[0]
        theirs = timed("-c", PIPELINE, run, banking / "test.csv")[0]
    write_page(
        options.out,
        "Large tables, and predicting",
        "Banking77's rows, drawn again and numbered, with MiniLM-L6. Times are of a whole process. "
        "The first step holds the longest rows, in fp32.",
        tables.table(
            ["Rows", "MB", "Seconds to the first step", "To its end", "Peak GiB by its start", "By its end"], starts
        ),
        f"Banking77's 3,080 test rows take {ours:.1f} s with `hf-pdd predict`, and {theirs:.1f} s with `pipeline`, "
        "both in batches of 64.",
    )


if __name__ == "__main__":
    main()
