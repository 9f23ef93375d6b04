"""The backbone's embeddings of the perturbed test images. With them, a new head is evaluated in seconds."""

from collections import defaultdict

import torch
from torch import Tensor

from shuffletruffle.analysis.embedding import Embedder, EmbeddingBatch
from shuffletruffle.analysis.evaluation import Evaluator, get_batch_size
from shuffletruffle.analysis.predictions import Predictions
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.data.images import Images
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.progress import track_progress

CACHED_FIELDS = ("features", "restored")


def embed_test_set(model: Classifier, test: Images, tests: list[str], seed: int) -> dict[str, Tensor]:
    """Return the embeddings of `test` under `model`: clean, and for each of `tests` with `seed`."""
    batch_size = get_batch_size(model)
    batches = [test.data[start : start + batch_size] for start in range(0, len(test), batch_size)]
    protocol = Protocol.parse(tests, seed)
    embedder = Embedder(model)
    chunks = defaultdict(list)
    for images in track_progress("restored test images" if model.solver else "shuffled test images", batches):
        for batch in protocol.perturb_batch(images, model.mean.device):
            embedded = embedder.embed(batch)
            for field in CACHED_FIELDS:
                if (values := getattr(embedded, field)) is not None:
                    chunks[get_key(model, batch.test, field)].append(values.cpu())
    return {key: torch.cat(values) for key, values in chunks.items()}


def evaluate_head(
    model: Classifier, test: Images, embeddings: dict[str, Tensor], tests: list[str], seed: int
) -> Predictions:
    """Evaluate `model` from the `embeddings` that `embed_test_set` gave for the same `test`, `tests` and `seed`."""
    evaluator = Evaluator(model)
    for batch in Protocol.parse(tests, seed).perturb_batch(test.data, model.mean.device):
        features = embeddings[get_key(model, batch.test, "features")]
        restored = embeddings.get(get_key(model, batch.test, "restored"))
        evaluator.add_batch(batch, test.labels, EmbeddingBatch(features, restored))
    return evaluator.compute_predictions()


def get_key(model: Classifier, perturbation: str, field: str) -> str:
    return f"{'solver' if model.solver else 'plain'}.{perturbation}.{field}"
