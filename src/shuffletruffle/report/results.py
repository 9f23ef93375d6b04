"""The data that a report is rendered from."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from shuffletruffle.analysis.metrics import compute_metrics
from shuffletruffle.analysis.paired_tests import PairedComparison, compare_models
from shuffletruffle.analysis.perturbations import CLEAN, RELIANCE_TESTS, Perturbation
from shuffletruffle.analysis.predictions import PREDICTIONS_FILE, Predictions
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.statistics import Estimate, estimate_accuracy, estimate_difference, estimate_ratio
from shuffletruffle.files import read_json
from shuffletruffle.models.model_store import MODEL_FILE, RECORD_FILE, TrainingRecord, read_record
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.report.published import describe_deviations

ATTENTION_FILE = "attention.png"


@dataclass(frozen=True)
class ModelResult:
    name: str
    predictions: Predictions
    inputs: Inputs
    patch_size: int | None = None  # The model is invariant to permutations of patches of this size.
    has_solver: bool = False
    embeds_as_logits: bool = False  # Whether it has its own head, so that its outputs serve as its embeddings.
    uses_mirror: bool = False  # Whether its logits are averaged with those of the flipped image.
    training: TrainingRecord | None = None
    attention: Figure | Path | None = None  # Its attention maps: a figure, or a PNG file with a PDF beside it.
    figure_directory: Path | None = None
    name_without_solver: str | None = None  # The name of the same classifier without a jigsaw solver, if known.

    @classmethod
    def read(cls, model_directory: Path, evaluation_directory: Path) -> "ModelResult":
        """Read the train stage's output in `model_directory`, and the evaluate stage's in `evaluation_directory`."""
        architecture = read_json(model_directory / MODEL_FILE)["blueprint"]
        return cls(
            name=model_directory.name,
            predictions=Predictions.load(evaluation_directory / PREDICTIONS_FILE),
            inputs=Inputs.model_validate(architecture["inputs"]),
            patch_size=architecture["patch_size"],
            has_solver=bool(architecture["solver"]),
            uses_mirror=architecture.get("mirror", False),
            attention=next(evaluation_directory.glob(ATTENTION_FILE), None),
            training=read_record(model_directory / RECORD_FILE),
            figure_directory=evaluation_directory,
        )

    @cached_property
    def metrics(self) -> dict[str, dict[str, float]]:
        return compute_metrics(self.predictions)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """By test, the accuracy or, without labels, the percentage of predictions that are unchanged."""
        return {test: estimate_accuracy(self.predictions.get_correct_flags(test)) for test in self.predictions.draws}

    def estimate_drop(self, tests: list[str]) -> Estimate:
        """Return the score that `tests` cost on average, in points."""
        return estimate_difference(self.predictions.compute_drops(tests))

    def estimate_relative_score(self, test: str) -> Estimate:
        """Return the score under `test` as a fraction of the clean score."""
        return estimate_ratio(self.predictions.compute_scores(test), self.predictions.compute_scores(CLEAN))

    def get_tag(self, name: str) -> str:
        """Return the training run's tag `name`, or "" if there is none."""
        return self.training["tags"].get(name, "") if self.training else ""

    def shares_classifier(self, other: "ModelResult") -> bool:
        """Return whether the pipeline trained one classifier for this model and for `other`."""
        if not (self.training and other.training):
            return False
        return self.training["parts"].get("classifier", "") == other.training["parts"].get("classifier")

    def is_invariant_to(self, perturbation: Perturbation) -> bool:
        """Return whether `perturbation` only permutes the patches that this model is invariant to."""
        if not (self.patch_size and perturbation.is_shuffle):
            return False
        image_size = self.predictions.image_size
        grid = perturbation.steps[0].get_grid(image_size)
        lengths = grid.patch_height, grid.patch_width, *grid.get_margins(image_size, image_size)
        return all(length % self.patch_size == 0 for length in lengths)


@dataclass(frozen=True)
class ReportData:
    results: list[ModelResult]  # The models that predict classes.
    data_description: str  # A short description of the data, for the title.
    protocol: Protocol
    main_tests: list[str]  # The perturbations whose scores, confusions and examples the page singles out.
    image_names: list[str]
    settings: dict[str, Any]  # The rows of the Settings table.
    precision: str = "fp32"
    notes: list[str] = field(default_factory=list)
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # Accuracies, by model and perturbation.
    pca_directory: Path | None = None  # The output directory of the pca stage.
    embedding_results: list[ModelResult] = field(default_factory=list)  # The models that output only embeddings.
    decisions: dict[str, Any] = field(default_factory=dict)  # The content of audit.json.

    @property
    def all_results(self) -> list[ModelResult]:
        return [*self.results, *self.embedding_results]

    @property
    def has_labels(self) -> bool:
        return self.all_results[0].predictions.labelled

    @property
    def tests(self) -> list[str]:
        """The names of all perturbations. `CLEAN` is first."""
        return [CLEAN, *self.protocol.tests]

    @property
    def shuffles(self) -> list[str]:
        """The perturbations that shuffle patches, from the fewest patches to the most."""
        return self.protocol.list_shuffles(self.all_results[0].predictions.image_size)

    @property
    def has_reliance_tests(self) -> bool:
        return RELIANCE_TESTS.keys() <= set(self.protocol.tests)

    @property
    def has_top5(self) -> bool:
        """Whether top-5 accuracy can be below 100%."""
        return any(len(result.predictions.classes) > 5 for result in self.results)

    @property
    def distinct_results(self) -> list[ModelResult]:
        """`results` without the copies that an audit put behind a jigsaw solver."""
        return [result for result in self.results if not result.name_without_solver]

    @property
    def unchanged_image_counts(self) -> dict[str, float]:
        """By perturbation, the mean number of images that a draw left unchanged, if there are any."""
        metrics = self.results[0].metrics
        counts = {test: metrics[test]["images"] - metrics[test]["images_moved"] for test in self.protocol.tests}
        return {test: count for test, count in counts.items() if count}

    @cached_property
    def deviations(self) -> dict[str, list[str]]:
        """By model name, the params that differ from the study's. Only models with published accuracies are checked."""
        split = {key: value for key, value in self.settings.items() if key in ("split.train", "split.validation")}
        by_model = {
            result.name: describe_deviations(result.name, result.training["params"] | split)
            for result in self.results
            if result.training and result.name in self.published
        }
        return {name: deviations for name, deviations in by_model.items() if deviations}

    @property
    def score_name(self) -> str:
        return "Accuracy" if self.has_labels else "Unchanged predictions"

    @cached_property
    def comparisons(self) -> list[PairedComparison]:
        return compare_models({result.name: result.predictions for result in self.results}) if self.results else []

    @cached_property
    def comparison_index(self) -> dict[tuple[str, str, str], PairedComparison]:
        """The comparisons by `(test, model, other)`, with each pair of models in both orders."""
        swapped = [comparison.swap_models() for comparison in self.comparisons]
        return {(row.test, row.model, row.other): row for row in [*self.comparisons, *swapped]}

    def find_best_model(self, test: str) -> ModelResult:
        """Return the model with the highest score under `test`."""
        return max(self.results, key=lambda result: result.estimates[test].value)

    def find_most_robust_model(self, test: str) -> ModelResult:
        """Return the model whose score drops least under `test`."""
        return min(self.results, key=lambda result: result.estimates[CLEAN].value - result.estimates[test].value)

    @cached_property
    def most_affected_model(self) -> ModelResult:
        """The model with the largest mean drop in score over `main_tests`."""
        return max(self.results, key=lambda result: result.estimate_drop(self.main_tests or [CLEAN]).value)

    def find_baseline(self, invariant: ModelResult) -> ModelResult | None:
        """Return the non-invariant model of the same family that is most similar to the model `invariant`, if any."""
        if invariant.name_without_solver or not invariant.training:
            return next((result for result in self.results if result.name == invariant.name_without_solver), None)
        record = invariant.training

        def compute_similarity(candidate: ModelResult) -> tuple[bool, bool, int]:
            assert candidate.training
            params = candidate.training["params"]
            is_trained_unshuffled = params.get("augment.shuffle", 0) == 0
            equal_param_count = sum(params.get(key) == value for key, value in record["params"].items())
            return candidate.shares_classifier(invariant), is_trained_unshuffled, equal_param_count

        candidates = [
            result
            for result in self.results
            if not result.patch_size and result.training and result.get_tag("family") == invariant.get_tag("family")
        ]
        return max(candidates, key=compute_similarity, default=None)
