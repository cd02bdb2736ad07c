import gc
import multiprocessing
import os

import pytest

# Set before the libraries read them: the tests use no network.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_XET"] = "1"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "60"  # for the stand-in Hub; a huge inherited value overflows the HTTP client
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or each worker of each test would import the libraries again.
multiprocessing.set_forkserver_preload(["hf_pdd.trainer", "pytest"])


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each train() runs a full garbage collection, which would rescan all the imported libraries."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    # Triton reports the objects that are still frozen at exit as leaks.
    gc.unfreeze()
