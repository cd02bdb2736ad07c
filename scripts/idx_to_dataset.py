"""Turn the IDX files of Fashion-MNIST or MNIST into Parquet files with the Hub's columns.

sudo apt-get install dataset-fashion-mnist
python scripts/idx_to_dataset.py /usr/share/datasets/fashion-mnist data/fashion_mnist
python recipes/fashion_mnist.py --dataset data/fashion_mnist
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import PIL.Image
from datasets import ClassLabel, Dataset, Features, Image

CLASS_NAMES = {
    "fashion": [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ],
    "digits": list("0123456789"),
}


def read_idx(path: Path) -> np.ndarray:
    data = gzip.decompress(path.read_bytes())
    dimensions = data[3]
    shape = np.frombuffer(data, ">u4", dimensions, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder with the four gzipped IDX files")
    parser.add_argument("target", type=Path, help="the folder to write train.parquet and test.parquet to")
    parser.add_argument("--classes", choices=CLASS_NAMES, default="fashion", help="which class names to store")
    args = parser.parse_args()

    features = Features({"image": Image(), "label": ClassLabel(names=CLASS_NAMES[args.classes])})
    for split, prefix in (("train", "train"), ("test", "t10k")):
        try:
            images = read_idx(args.source / f"{prefix}-images-idx3-ubyte.gz")
            labels = read_idx(args.source / f"{prefix}-labels-idx1-ubyte.gz")
        except OSError as error:
            parser.error(str(error))
        rows = Dataset.from_dict({"image": [PIL.Image.fromarray(i) for i in images], "label": labels}, features)
        args.target.mkdir(parents=True, exist_ok=True)
        rows.to_parquet(args.target / f"{split}.parquet")
        print(f"{args.target / split}.parquet: {len(rows):,} rows")


if __name__ == "__main__":
    main()
