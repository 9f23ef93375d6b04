"""The MLflow data set of a training. It has no pixels, file names or paths, since the images may be private."""

import json

from mlflow.entities import Dataset, DatasetInput, InputTag

from shuffletruffle.files import hash_json
from shuffletruffle.models.model_store import TrainingRecord

SPLIT_SIZE_PREFIX = "images."  # Of the tags that hold each split's size.
# By the tag `data`. These apply only to public data: FoodVision's `photographs` may be the user's own.
SOURCE_URLS = {
    "cifar10": "https://www.cs.toronto.edu/~kriz/cifar.html",
    "cifar100": "https://www.cs.toronto.edu/~kriz/cifar.html",
    "digits": "https://scikit-learn.org/stable/modules/generated/sklearn.datasets.load_digits.html",
    "photographs": "https://github.com/mrdbourke/pytorch-deep-learning/raw/main/data/pizza_steak_sushi.zip",
}


def build_split_tags(**split_sizes: int) -> dict[str, str]:
    """Return the tags of a training whose splits have `split_sizes`, in images."""
    return {SPLIT_SIZE_PREFIX + split: str(size) for split, size in split_sizes.items()}


def build_dataset_input(record: TrainingRecord) -> DatasetInput:
    """Return the data set of the training `record`, with its source and split sizes."""
    tags = record["tags"]
    if record["public_data"] and tags["data"] in SOURCE_URLS:
        source_type, source = "http", json.dumps({"url": SOURCE_URLS[tags["data"]]})
    else:
        source_type, source = "code", json.dumps({"tags": {"source": tags["data"]}})
    split_sizes = {
        f"{key.removeprefix(SPLIT_SIZE_PREFIX)}_images": int(value)
        for key, value in sorted(tags.items())
        if key.startswith(SPLIT_SIZE_PREFIX)
    }
    profile = json.dumps(split_sizes) if split_sizes else None
    # MLflow keeps the details of the first data set with a given name and digest, so the digest covers them.
    digest = hash_json([tags["data_hash"], source, profile])[:8]
    dataset = Dataset(tags["data"], digest, source_type, source, profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
