"""The methods section: what an evaluation did, in prose that can be pasted into a paper."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

from shuffletruffle.analysis import transforms
from shuffletruffle.analysis.metrics import CALIBRATION_BIN_COUNT
from shuffletruffle.analysis.perturbations import RELIANCE_TESTS, permute_patches
from shuffletruffle.report.formatting import format_count, format_value, join_items
from shuffletruffle.report.results import ModelResult, ReportData

DEFINITIONS: dict[Callable[..., Any], str] = {
    permute_patches: "A shuffle is a uniformly random permutation, which can be the identity.",
    transforms.rotate_patches: "Each rotated patch is turned by a random multiple of 90 degrees.",
    transforms.drop_patches: "Dropped patches are chosen at random and filled with mid-gray.",
    transforms.shuffle_pixels: "Pixels are permuted independently within each patch.",
    transforms.shuffle_channels: "The channel shuffle applies one of the six channel orders at random.",
    transforms.add_noise: "Noise is independent for each pixel and channel, and the sum is clipped to 8 bits.",
    transforms.convert_to_gray: "Grayscale is the ITU-R BT.601 luma.",
    transforms.apply_gaussian_blur: "The blur repeats the edge pixels.",
    transforms.apply_bilateral_filter: (
        f"The bilateral filter of diameter d has a color sigma of 15d - 10 and a spatial sigma of "
        f"{transforms.BILATERAL_SPATIAL_SIGMA}, as OpenCV defines them."
    ),
    transforms.scale_contrast: "Contrast is scaled about the image's mean luma.",
    transforms.compress_as_jpeg: "JPEG compression uses libjpeg's quality scale and 4:2:0 chroma subsampling.",
}
# By the text that cites them.
REFERENCES = {
    "Agresti and Min": "A. Agresti and Y. Min. "
    "Simple improved confidence intervals for comparing matched proportions. Statistics in Medicine, 2005.",
    "Burgert et al.": "T. Burgert, O. Stoll, P. Rota and B. Demir. ImageNet-trained CNNs are not biased towards "
    "texture: revisiting feature reliance through controlled suppression. NeurIPS, 2025.",
    "Caron et al.": "M. Caron et al. Emerging properties in self-supervised vision transformers. ICCV, 2021.",
    "Durkalski et al.": "V. Durkalski, Y. Palesch, S. Lipsitz and P. Rust. Analysis of clustered matched-pair data. "
    "Statistics in Medicine, 2003.",
    "Geirhos et al.": "R. Geirhos, K. Meding and F. Wichmann. Beyond accuracy: quantifying trial-by-trial behaviour "
    "of CNNs and humans by measuring error consistency. NeurIPS, 2020.",
    "Guo et al.": "C. Guo, G. Pleiss, Y. Sun and K. Weinberger. On calibration of modern neural networks. ICML, 2017.",
    "Holm's": "S. Holm. A simple sequentially rejective multiple test procedure. "
    "Scandinavian Journal of Statistics, 1979.",
}


def compose_methods(report_data: ReportData) -> list[str]:
    """Return the paragraphs that describe the evaluation in `report_data`."""
    paragraphs = [
        [describe_data(report_data), *describe_training(report_data), *describe_models(report_data)],
        describe_perturbations(report_data),
        describe_metrics(report_data),
        describe_statistics(report_data),
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def list_references(paragraphs: Iterable[str]) -> list[str]:
    """Return the works that `paragraphs` cite."""
    text = " ".join(paragraphs)
    return [reference for citation, reference in REFERENCES.items() if citation in text]


def describe_data(report_data: ReportData) -> str:
    models = join_items([result.name for result in report_data.all_results if not result.name_without_solver])
    images = format_count(len(report_data.image_names), "image")
    return (
        f"We evaluated {models} on {images} from {report_data.data_description}, in {report_data.precision}, "
        f"with shuffletruffle {version('shuffletruffle')}."
    )


def describe_training(report_data: ReportData) -> list[str]:
    records = [result.training for result in report_data.results if result.training]
    if not records:
        return []
    seeds = join_items(sorted({format_value(record["params"].get("seed")) for record in records}))
    precisions = join_items(sorted({record["tags"].get("precision", "fp32") for record in records}))
    return [
        f"Each model was trained once, in {precisions} with seed {seeds}. No test image was used to select weights."
    ]


def describe_models(report_data: ReportData) -> list[str]:
    """Return each model's preprocessing and scoring. Models for which a statement is the same share its sentence."""
    names_by_statement = defaultdict(list)
    for result in report_data.all_results:
        decisions = report_data.decisions.get("models", {}).get(result.name, {})
        for statement in list_model_statements(result, decisions):
            names_by_statement[statement].append(result.name)
    statements = sorted(names_by_statement.items(), key=lambda item: not item[0].startswith("images"))
    return [
        f"For {'every model' if len(names) == len(report_data.all_results) > 1 else join_items(names)}, {statement}."
        for statement, names in statements
    ]


def list_model_statements(result: ModelResult, decisions: dict[str, Any]) -> list[str]:
    statements = [describe_preprocessing(result, decisions)]
    if result.has_solver:
        statements.append(
            f"a jigsaw solver first rearranged the {result.patch_size}-pixel patches. It can undo only shuffles that "
            "keep those patches whole, and also rearranges the original images"
        )
    elif result.patch_size:
        statements.append(f"the architecture is invariant to permutations of {result.patch_size}-pixel patches")
    if result.embeds_as_logits:
        statements.append("the outputs of the classification head served as the embeddings")
    if result.uses_mirror:
        statements.append("the logits of each image and of its horizontal flip were averaged")
    if decisions.get("probe"):
        statements.append(f"embeddings were classified by a vote of the {decisions['probe']} (Caron et al., 2021)")
    elif decisions.get("prompts"):
        statements.append(f"classification was zero-shot, with prompts such as “{decisions['prompts'][0]}”")
    if decisions.get("subset"):
        statements.append("predictions were restricted to the classes of the data")
    return statements


def describe_preprocessing(result: ModelResult, decisions: dict[str, Any]) -> str:
    inputs = result.inputs
    framing = inputs.framing
    size = f"{framing.size}×{framing.size}"
    target = f"{framing.resize}×{framing.resize}" if framing.squash else f"a shorter side of {framing.resize}"
    geometry = f"resized to {target} pixels ({framing.interpolation}) and center-cropped to {size}"
    if framing.resize == framing.size or not decisions.get("resizes_arrays_of_its_size", True):
        geometry += ", unless they had that size"
    mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (inputs.mean, inputs.std))
    return (
        f"images were {geometry}, and normalized with mean ({mean}) and standard deviation ({std}) on a scale of 0 to 1"
    )


def describe_perturbations(report_data: ReportData) -> list[str]:
    protocol = report_data.protocol
    if not protocol.perturbations:
        return []
    labels = "; ".join(perturbation.description for perturbation in protocol.perturbations)
    sentences = [f"We applied these perturbations after cropping and before normalization: {labels}."]
    steps = [step for perturbation in protocol.perturbations for step in perturbation.steps]
    if len(steps) > len(protocol.perturbations):
        sentences.append("A plus sign joins steps that were applied in that order.")
    functions = [step.kind.function for step in steps]
    sentences += [definition for function, definition in DEFINITIONS.items() if function in functions]
    image_sizes = {result.predictions.image_size for result in report_data.all_results}
    if any(step.get_grid(size).count_pixels() < size**2 for step in steps if step.is_patchwise for size in image_sizes):
        sentences.append("Where the patches do not tile the image, they are centered, and the margin is unchanged.")
    if any(perturbation.is_random for perturbation in protocol.perturbations):
        draws = "once" if protocol.repeats == 1 else f"{protocol.repeats} times"
        sentences.append(
            f"Each random perturbation was drawn {draws} per image, from seed {protocol.seed} "
            "and independently of the model."
        )
    if report_data.has_reliance_tests:
        sentences.append(describe_reliance_tests(report_data))
    return sentences


def describe_reliance_tests(report_data: ReportData) -> str:
    labels_by_feature = defaultdict(list)
    for test, feature in RELIANCE_TESTS.items():
        labels_by_feature[feature].append(report_data.protocol.describe_test(test))
    features = [f"{feature} ({'; '.join(labels)})" for feature, labels in labels_by_feature.items()]
    return f"Following Burgert et al. (2025), we measured reliance by suppressing {join_items(features)}."


def describe_metrics(report_data: ReportData) -> list[str]:
    sentences = []
    if report_data.results and report_data.has_labels:
        ranks = "top-1 and top-5" if report_data.has_top5 else "top-1"
        sentences.append(
            f"We report {ranks} accuracy, accuracy relative to that on the original images, and the expected "
            f"calibration error over {CALIBRATION_BIN_COUNT} equal-width bins (Guo et al., 2017)."
        )
        if report_data.comparisons:
            sentences.append(
                "Error consistency is Cohen's kappa of which images two models classify correctly "
                "(Geirhos et al., 2020)."
            )
    elif report_data.results:
        sentences.append(
            "Without labels, we report the percentage of predictions that a perturbation leaves unchanged."
        )
    if report_data.protocol.tests:
        sentences.append(
            "The embedding shift is the mean distance between the embeddings of an image and of its perturbed version, "
            "divided by the root mean square distance between the embeddings of two original images."
        )
    if any(result.predictions.repeats > 1 for result in report_data.all_results):
        sentences.append("Each metric is a mean over the draws, and ± gives the standard deviation between draws.")
    return sentences


def describe_statistics(report_data: ReportData) -> list[str]:
    if not report_data.results:
        return []
    has_repeats = report_data.results[0].predictions.repeats > 1
    sentences = ["Scores have 95% Wilson intervals, and paired differences the intervals of Agresti and Min (2005)."]
    if has_repeats:
        sentences.append(
            "The statistical unit is the image: its draws were averaged first, and the Wilson intervals use the "
            "effective sample size."
        )
    if report_data.comparisons:
        extension = ", or its extension to clustered pairs by Durkalski et al. (2003)" if has_repeats else ""
        sentences.append(
            f"Models were compared with McNemar's exact test{extension}. The p-values, but not the intervals, were "
            f"corrected by Holm's method for {format_count(len(report_data.comparisons), 'comparison')}."
        )
    sentences.append("These statistics account for the sampling of images, but not for the training seed.")
    return sentences
