"""Preparing an audio classification run."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForAudioClassification

from ..data.columns import file_column
from ..data.folders import AUDIO
from ..data.labels import label_settings
from ..data.splits import Split, load_splits
from ..vision.decode import read_bytes
from ..vision.encoded import read_files
from .options import AudioOptions
from .scoring import Scoring
from .workload import Workload

# Convolutional encoders fail on less than a few frames.
_LEAST_SECONDS = 0.25


class Recordings(torch.utils.data.Dataset[dict[str, Any]]):
    """Serves the features of each recording in `files`: mixed to one channel, at the model's rate."""

    def __init__(self, files: Dataset, labels: np.ndarray | None, extractor: Any, seconds: float) -> None:
        try:
            import soundfile  # noqa: F401
            import soxr  # noqa: F401
        except ImportError:
            raise ValueError("Audio needs soundfile and soxr: pip install 'hf_pdd[audio]'.") from None
        self.files, self.labels, self.extractor, self.seconds = files.with_format("arrow"), labels, extractor, seconds

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> dict[str, Any]:
        import soxr

        with self._open(row) as file:
            samples = file.read(round(self.seconds * file.samplerate), "float32", always_2d=True).mean(1)
            samples = soxr.resample(samples, file.samplerate, rate := self.extractor.sampling_rate)
        samples = np.pad(samples, (0, max(round(_LEAST_SECONDS * rate) - len(samples), 0)))
        features = {name: values[0] for name, values in self.extractor(samples, sampling_rate=rate).items()}
        return features if self.labels is None else features | {"labels": int(self.labels[row])}

    def unreadable(self) -> np.ndarray:
        """A mask of the files whose header cannot be read."""
        failed = np.zeros(len(self), bool)
        for row in tqdm(range(len(self)), "Checking", disable=None, leave=False):
            try:
                self._open(row).close()
            except OSError, RuntimeError, ValueError:
                failed[row] = True
        return failed

    def _open(self, row: int) -> Any:
        import soundfile

        (file,) = read_files(self.files, [row])
        return soundfile.SoundFile(file["path"] if file and file["bytes"] is None else io.BytesIO(read_bytes(file)))


@dataclass
class Padding:
    extractor: Any

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        features = [{name: value for name, value in row.items() if name != "labels"} for row in rows]
        # Spectrograms all have one size already.
        same = self.extractor.model_input_names[0] != "input_values" or np.ndim(rows[0]["input_values"]) > 1
        padded = (
            torch.utils.data.default_collate(features) if same else self.extractor.pad(features, return_tensors="pt")
        )
        return {**padded, **({"labels": torch.tensor([row["labels"] for row in rows])} if "labels" in rows[0] else {})}


def prepare_audio(options: AudioOptions) -> Workload:
    extractor = AutoFeatureExtractor.from_pretrained(options.model)

    def recordings(split: Split) -> Recordings:
        return Recordings(
            file_column(split.rows, options.audio_column, "audio"), split.labels, extractor, options.max_seconds
        )

    splits = load_splits(
        options, AUDIO, usable=lambda split, _: split.without(recordings(split).unreadable(), "that cannot be read")
    )

    def build(class_names: list[str]) -> torch.nn.Module:
        config = AutoConfig.from_pretrained(options.model, **label_settings(class_names))
        if getattr(config, "mask_time_prob", 0):  # it fails on a batch of short recordings
            config.apply_spec_augment = False
        model = AutoModelForAudioClassification.from_pretrained(
            options.model, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
        )
        getattr(model, "freeze_feature_encoder", lambda: None)()
        return model

    train = recordings(splits.train)
    return Workload(
        "audio-classification",
        train,
        recordings(splits.eval),
        Scoring(splits.class_names),
        build,
        options.model,
        trainer_keywords={"processing_class": extractor, "data_collator": Padding(extractor)},
        splits=splits,
        inputs=train.files.column_names,
    )
