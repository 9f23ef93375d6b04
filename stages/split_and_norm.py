"""Split off a validation set, and compute the normalization statistics of the training images."""

import shutil
from pathlib import Path

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.split import compute_inputs, split_dataset
from shuffletruffle.files import write_json
from shuffletruffle.params.data import Split
from shuffletruffle.pipeline.stage import run, write_output


def main(raw_directory: Path, output_directory: Path, *, split: Split) -> None:
    dataset = Dataset.load(raw_directory)
    train, validation = split_dataset(dataset, split)
    with write_output(output_directory) as staging:
        train.save(staging / "train.npz")
        validation.save(staging / "validation.npz")
        dataset.test.save(staging / "test.npz")
        write_json(staging / "inputs.json", compute_inputs(train, dataset).model_dump())
        shutil.copyfile(raw_directory / "summary.json", staging / "summary.json")
    print(f"{len(train):,} training, {len(validation):,} validation and {len(dataset.test):,} test images")


if __name__ == "__main__":
    run(main)
