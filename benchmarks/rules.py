"""The default rule beside the full run, the control and its peers.

DATA holds a folder for each data set: see docs/results.md. Each result is saved as it ends, so the command resumes,
and several copies of it share the work. Delete a method's lines from the results to run it again.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import torch
import transformers
from filelock import FileLock, Timeout

from . import plan, rules_report, trial
from .markdown import RESULTS, parser_for

LOG = RESULTS / "rules.jsonl"


def read_results() -> list[plan.Result]:
    return [json.loads(line) for line in LOG.read_text().splitlines()] if LOG.exists() else []


def run_next(options: argparse.Namespace) -> bool:
    def done() -> set[str]:
        return {trial.Trial(r["workload"], r["method"], r["seed"], r["settings"]).key for r in read_results()}

    finished = done()
    for each in plan.trials(read_results()):
        asked = (each.workload, options.workloads), (each.method, options.methods), (each.seed, options.seeds)
        if any(values and value not in values for value, values in asked) or each.key in finished:
            continue
        lock = Path(tempfile.gettempdir(), f"hf-pdd-{sha256(each.key.encode()).hexdigest()[:16]}.lock")
        with suppress(Timeout), FileLock(lock, timeout=0):
            if each.key not in done():
                line = json.dumps(trial.run(each, options.data) | {"idle": options.idle, "threads": options.threads})
                with LOG.open("a") as log:
                    log.write(line + "\n")
                print(line, flush=True)
            return True
    return False


def main() -> None:
    parser = parser_for(__doc__, "rules")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--workloads", nargs="+", choices=plan.WORKLOADS)
    parser.add_argument("--methods", nargs="+", choices=["default", "full", "control", "paper", *plan.PEERS])
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--idle", action="store_true", help="nothing else is running, so the times can be reported")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    RESULTS.mkdir(exist_ok=True)
    while run_next(options):
        pass
    rules_report.write(read_results(), options.out)


if __name__ == "__main__":
    main()
