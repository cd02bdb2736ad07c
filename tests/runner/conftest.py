import datasets
import pytest
from accelerate.state import AcceleratorState
from tiny_data import write_folders


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def photos(tmp_path):
    write_folders(tmp_path / "photos/train", ["cat", "dog", "fox"], 16)
    write_folders(tmp_path / "photos/val", ["cat", "dog", "fox"], 4)
    return tmp_path / "photos"
