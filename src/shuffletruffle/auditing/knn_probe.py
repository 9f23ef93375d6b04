"""A weighted k-nearest-neighbor classifier for feature extractors, as in Caron et al.'s DINO."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shuffletruffle.analysis.evaluation import zero_masked_logits
from shuffletruffle.auditing.batches import BatchLoader, get_framing
from shuffletruffle.data.readers.image_data import DataSplit
from shuffletruffle.errors import UserError
from shuffletruffle.progress import ProgressBar

NEIGHBOR_COUNT = 20
TEMPERATURE = 0.07
MIN_VOTE_FRACTION = 1e-6  # For a class with no neighbor, so that the loss is finite.
QUERIES_PER_CHUNK = 64


class KnnHead(nn.Module):
    """Maps N x width embeddings to N x classes logits: the logarithm of each class's fraction of the vote."""

    embeddings: Tensor
    labels: Tensor

    def __init__(self, embeddings: Tensor, labels: Tensor, class_count: int) -> None:
        super().__init__()
        self.register_buffer("embeddings", normalize_embeddings(embeddings))
        self.register_buffer("labels", labels)
        self.class_count = class_count

    def forward(self, queries: Tensor) -> Tensor:
        with torch.autocast(queries.device.type, enabled=False):
            chunks = normalize_embeddings(queries).split(QUERIES_PER_CHUNK)
            return torch.cat([self.compute_log_votes(chunk) for chunk in chunks])

    def compute_log_votes(self, queries: Tensor) -> Tensor:
        similarities, indices = (queries @ self.embeddings.T).topk(min(NEIGHBOR_COUNT, len(self.labels)))
        weights = (similarities / TEMPERATURE).softmax(1)
        votes = weights.new_zeros(len(queries), self.class_count).scatter_add(1, self.labels[indices], weights)
        return votes.clamp(min=MIN_VOTE_FRACTION).log()


def normalize_embeddings(embeddings: Tensor) -> Tensor:
    return F.normalize(zero_masked_logits(embeddings), dim=1)


@torch.no_grad()
def fit_knn_heads(loader: BatchLoader, train_split: DataSplit, labels: list[str | int], classes: list[str]) -> None:
    """Give each of `loader.models` a `KnnHead` over `train_split`, with an output for each label, named `classes`."""
    if any(model.width == 1 for model in loader.models):
        raise UserError("`--probe knn` needs embeddings of two or more dimensions, but a model has one output")
    class_indices = {label: index for index, label in enumerate(labels)}
    image_count = sum(label is not None for label in train_split.labels)
    targets: list[int] = []
    buffers = [torch.empty(image_count, model.width, device=model.mean.device) for model in loader.models]
    with ProgressBar("probe", image_count) as progress:
        for batch in loader.load_batches(sample for sample in train_split.read_samples() if sample.label is not None):
            rows = slice(len(targets), len(targets) + len(batch.names))
            for model, embeddings in zip(loader.models, buffers, strict=True):
                embeddings[rows] = model.embed(batch.images[get_framing(model)])
            targets += [class_indices[label] for label in batch.labels if label is not None]
            progress.update(len(batch.names))
    for model, embeddings in zip(loader.models, buffers, strict=True):
        model.head = KnnHead(embeddings, torch.tensor(targets, device=embeddings.device), len(classes))
        model.classes = classes
