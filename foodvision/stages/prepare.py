"""Decode, resize and crop the images as the pretrained weights expect. Both models train on these pixels."""

from dataclasses import replace
from pathlib import Path

from shuffletruffle.data.folder import read_folder
from shuffletruffle.files import read_json
from shuffletruffle.foodvision.preprocessing import PREPROCESSING
from shuffletruffle.pipeline.stage import run, write_output


def main(source_path: Path, output_directory: Path, *, weights: str, test_share: float, seed: int) -> None:
    source = read_json(source_path)
    dataset = read_folder(Path(source["folder"]), PREPROCESSING[weights].framing, test_share, seed)
    if dataset.validation:
        print("The validation images are unused: this pipeline always keeps the last epoch's weights.")
    with write_output(output_directory) as staging:
        replace(dataset, is_public=source["public"]).save(staging)


if __name__ == "__main__":
    run(main)
