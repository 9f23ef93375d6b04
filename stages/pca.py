"""Plot a PCA of each model's embeddings of a few test images and their shuffled versions."""

from pathlib import Path

from shuffletruffle.analysis.drawing import picture_grid, save_figure
from shuffletruffle.analysis.pca import assign_class_colors, draw_numbered_images, draw_projections, project_embeddings
from shuffletruffle.analysis.perturbations import CLEAN, describe_perturbation
from shuffletruffle.analysis.shuffled_test_sets import load_test_sets
from shuffletruffle.data.split import select_class_balanced
from shuffletruffle.files import read_json, write_json
from shuffletruffle.models.storage import load_model
from shuffletruffle.pipeline.stage import run, write_output
from shuffletruffle.tracking.tracker import ModelOutputs, log_stage_results
from shuffletruffle.training.device import use_full_precision


def main(
    models_directory: Path,
    split_directory: Path,
    shuffled_directory: Path,
    output_directory: Path,
    *,
    lineup: list[str],
    patch_sizes: list[int],
    image_count: int,
    balance_classes: bool,
) -> None:
    """Use the first `image_count` test images or, with `balance_classes`, a balanced subset. A user's may be sorted."""
    test_sets = load_test_sets(split_directory, shuffled_directory, patch_sizes)
    classes = read_json(split_directory / "inputs.json")["classes"]
    indices = select_class_balanced(test_sets[CLEAN].labels, image_count) if balance_classes else slice(image_count)
    samples = {perturbation: images[indices] for perturbation, images in test_sets.items()}
    projections = {}
    for name in lineup:
        model = load_model(models_directory / name)
        use_full_precision()
        projections[name] = project_embeddings(model, samples)

    with write_output(output_directory) as staging:
        outputs = []
        for name, projection in projections.items():
            save_figure(draw_projections({name: projection}, None), staging / name / "panel.svg")
            figure = save_figure(draw_projections({name: projection}, classes), staging / name / "pca.png")
            metrics = dict(zip(("pca_explained_1", "pca_explained_2"), projection.explained_variance, strict=True))
            outputs.append(ModelOutputs(models_directory / name, [figure], metrics))
        save_figure(draw_projections(projections, classes), staging / "overview.png", "pdf")
        examples = [images.data[0] for images in samples.values()]
        titles = list(map(describe_perturbation, samples))
        save_figure(picture_grid(examples, titles, len(samples)), staging / "shuffles.png")
        save_figure(draw_numbered_images(samples[CLEAN], classes), staging / "images.png")
        class_colors = assign_class_colors(samples[CLEAN].labels)
        write_json(staging / "key.json", [[classes[label], color] for label, color in class_colors.items()])
        explained_variance = {name: projection.explained_variance for name, projection in projections.items()}
        write_json(staging / "explained_variance.json", explained_variance)
        log_stage_results("pca", staging, outputs)


if __name__ == "__main__":
    run(main)
