"""`make results`: record the workspace's CIFAR-10 results in results/, and render the docs' tables from results/."""

import re
import subprocess
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.results import (
    MAIN_PERTURBATIONS,
    Entries,
    EvaluatedModel,
    read_benchmark_records,
    read_model_entries,
    record_model,
)
from benchmarks.timing import Row
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.predictions import PREDICTIONS_FILE, Predictions
from shuffletruffle.data.images import Images
from shuffletruffle.files import write_text
from shuffletruffle.models.model_store import RECORD_FILE, read_record
from shuffletruffle.models.storage import load_model
from shuffletruffle.params.base import flatten_keys, read_yaml
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.report.published import PUBLISHED_ACCURACIES, describe_deviations
from shuffletruffle.training.device import set_up_device

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if b"<!-- results" in page.read_bytes()]
LINEUPS = read_yaml(ROOT / "params.yaml")["lineups"]
# A page requests a table with `<!-- results: RENDERER ARGUMENT... -->`. The text up to `<!-- end -->` is replaced.
BLOCK_PATTERN = re.compile(r"(?P<start><!-- results: (?P<request>[\w -]+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
NOT_MEASURED = "not measured"
HIDDEN_COLUMNS = {"batch", "set-up s", "baseline images"}  # Recorded in results/, but omitted from the docs.


def record_workspace() -> None:
    """Record each model of the current lineup, if the pipeline is up to date and its data is CIFAR-10."""
    pipeline = PipelineConfig.read()
    profile = pipeline.profile
    if pipeline.current_profile.data.source != "cifar10" or subprocess.run(["dvc", "status", "--quiet"]).returncode:
        print("The workspace holds no up-to-date run on CIFAR-10, so nothing new is recorded.")
        return
    lineup_options = (f" --lineup {key}" for key, names in pipeline.lineups.items() if names == pipeline.lineup)
    command = f"shuffletruffle run --profile {profile}{next(lineup_options, '')}"
    split_params = flatten_keys({"split": pipeline.current_profile.split.model_dump(exclude={"seed"})})
    test_set = Images.load(Path("data/split/test.npz"))
    device = set_up_device()
    for name in pipeline.lineup:
        model_directory = Path("data/models", profile, name)
        record = read_record(model_directory / RECORD_FILE)
        is_replication = profile == "full" and name in PUBLISHED_ACCURACIES
        if is_replication and describe_deviations(name, record["params"] | split_params):
            print(f"{name} differs from the study's settings, so it is not recorded.")
            continue
        assert record["acc_val"] is not None  # Only FoodVision's models train without a validation split.
        evaluated = EvaluatedModel(
            config=pipeline.get_training_config(name),
            model=load_model(model_directory).to(device),
            histories=record["histories"],
            validation_accuracy=record["acc_val"],
            test_set=test_set,
            predictions=Predictions.load(Path("plots", profile, "models", name, PREDICTIONS_FILE)),
        )
        record_model(profile, name, evaluated, command)


def format_table(rows: list[Row]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True)


def format_accuracies(accuracies: Iterable[float]) -> str:
    return " / ".join(f"{accuracy:.1f}" for accuracy in accuracies)


def format_heading(perturbation: str) -> str:
    if perturbation == CLEAN:
        return "Original"
    if match := re.fullmatch(r"p(\d+)", perturbation):
        return f"{match[1]}-pixel shuffle"
    if match := re.fullmatch(r"g(\d+)", perturbation):
        return f"{match[1]}×{match[1]} grid"
    return f"`{perturbation}`"


def format_provenance(entries: Entries) -> str:
    """Return a bullet for each distinct command, seed and hardware. If there are several, each lists its models."""
    names_by_provenance = defaultdict(list)
    for name, entry in entries.items():
        names_by_provenance[f"`{entry['command']}`, seed {entry['seed']}, on {entry['hardware']}"].append(f"`{name}`")
    if len(names_by_provenance) == 1:
        return f"- {next(iter(names_by_provenance))}."
    return "\n".join(f"- {provenance} ({', '.join(names)})." for provenance, names in names_by_provenance.items())


def render_headline() -> str:
    """Return the README's table. For a model that several devices have trained, it shows the GPU's figures."""

    def format_accuracy(profile: str, name: str, perturbation: str) -> str:
        entry = ChainMap(*read_model_entries(profile, [name]).values()).get(name)
        return f"{entry['accuracies'][MAIN_PERTURBATIONS.index(perturbation)]:.1f}" if entry else NOT_MEASURED

    rows = []
    for name, published in PUBLISHED_ACCURACIES.items():
        row = {"Model": f"`{name}`"}
        for perturbation in MAIN_PERTURBATIONS:
            row[format_heading(perturbation)] = format_accuracy("quick", name, perturbation)
        row["Original, `full`"] = format_accuracy("full", name, CLEAN)
        row["Original, published"] = f"{published[CLEAN]:.1f}"
        rows.append(row)
    return format_table(rows)


def render_accuracies(lineup: str, profile: str) -> str:
    """Return a row for each model of `lineup`, with a group of columns for each device."""
    entries_by_device = read_model_entries(profile, LINEUPS[lineup])
    rows = []
    for name in LINEUPS[lineup]:
        row = {"Model": f"`{name}`"}
        if profile == "full" and name in PUBLISHED_ACCURACIES:
            row["Published"] = format_accuracies(PUBLISHED_ACCURACIES[name].values())
        for device, entries in entries_by_device.items():
            if name not in entries:
                row[device] = NOT_MEASURED
                continue
            entry = entries[name]
            row[device] = format_accuracies(entry["accuracies"])
            row[f"{device} training"] = f"{entry['epochs']} epochs, {entry['train_seconds']} s"
            if entry["restored"] is not None:
                row[f"{device} restored"] = f"{entry['restored']:.2f}%"
        rows.append(row)
    return "\n".join([format_table(rows), "", *map(format_provenance, entries_by_device.values())])


def render_patch_sizes(lineup: str, profile: str) -> str:
    """Return a table for each device, with a column for every recorded perturbation."""
    sections = []
    for entries in read_model_entries(profile, LINEUPS[lineup]).values():
        rows = [build_patch_size_row(name, entry) for name, entry in entries.items()]
        sections += [format_table(rows), format_provenance(entries)]
    return "\n\n".join(sections) or NOT_MEASURED


def build_patch_size_row(name: str, entry: dict[str, Any]) -> Row:
    accuracies = dict(zip(MAIN_PERTURBATIONS, entry["accuracies"], strict=True)) | entry["finer"]
    row = {"Model": f"`{name}`"}
    row |= {format_heading(perturbation): f"{accuracy:.2f}" for perturbation, accuracy in accuracies.items()}
    if "without_mirror" in entry:
        row["Original, without `mirror`"] = f"{entry['without_mirror']:.2f}"
    row["Training"] = f"{entry['train_seconds']} s"
    if entry["restored"] is not None:
        row |= {"Of which the solver": f"{entry['solver_seconds']} s", "Restored": f"{entry['restored']:.2f}%"}
    return row


def render_benchmark(name: str) -> str:
    """Return the table of the benchmark `name` for each recorded device and precision."""
    sections = []
    for record in read_benchmark_records(name):
        rows = [{key: value for key, value in row.items() if key not in HIDDEN_COLUMNS} for row in record["rows"]]
        sections += [f"`{record['command']}`, on {record['hardware']}:", format_table(rows)]
    return "\n\n".join(sections) or NOT_MEASURED


def render_imagenet(view: str) -> str:
    """Return the `view` of the `imagenet` benchmark, which is a key of `IMAGENET_VIEWS`, from its first record."""
    records = read_benchmark_records("imagenet")
    if not records:
        return NOT_MEASURED
    source = f"`{records[0]['command']}`, on {records[0]['hardware']}"
    return IMAGENET_VIEWS[view]({row["model"]: row for row in records[0]["rows"]}, source)


def format_imagenet_summary(rows: dict[str, Row], _source: str) -> str:
    plain = rows["ResNet-50"]
    with_solver = rows["ResNet-50+solver"]
    return (
        f"On {plain['images']} ImageNet images, which may be among its training images, ResNet-50 drops from "
        f"{plain[CLEAN]:.1f}% to {plain['g14']:.1f}% accuracy when\ntheir 196 patches are shuffled. "
        f"Behind a jigsaw solver that was trained for {with_solver['solver_seconds']} seconds on "
        f"{with_solver['solver_images']} images of food,\nit scores {with_solver['g14']:.1f}% under any such shuffle."
    )


def format_imagenet_grids(rows: dict[str, Row], source: str) -> str:
    table_rows = []
    for name, row in rows.items():
        accuracies = {format_heading(key): f"{row[key]:.1f}" for key in (CLEAN, "g2", "g4", "g7", "g14")}
        table_rows.append({"Model": name} | accuracies)
    return f"{source}, with {rows['ResNet-50']['images']} images:\n\n{format_table(table_rows)}"


def format_imagenet_solver(rows: dict[str, Row], source: str) -> str:
    table_rows = [
        {
            "Model": name,
            "Original": f"{row[CLEAN]:.1f}",
            "Shuffled": f"{row['g14']:.1f}",
            "Shuffled, with the solver": f"{with_solver['g14']:.1f}",
            "Restored exactly": f"{with_solver['restored']:.1f}%",
        }
        for name, row in rows.items()
        if (with_solver := rows.get(f"{name}+solver"))
    ]
    solver_row = rows["ResNet-50+solver"]
    training = f"The solver was trained on {solver_row['solver_images']} images in {solver_row['solver_seconds']} s."
    return f"{source}, with {solver_row['images']} images:\n\n{format_table(table_rows)}\n\n{training}"


IMAGENET_VIEWS = {"summary": format_imagenet_summary, "grids": format_imagenet_grids, "solver": format_imagenet_solver}
RENDERERS: dict[str, Callable[..., str]] = {
    "headline": render_headline,
    "accuracy": render_accuracies,
    "patch-sizes": render_patch_sizes,
    "speed": render_benchmark,
    "imagenet": render_imagenet,
}


def render(page_text: str) -> str:
    """Return `page_text` with every results block regenerated from results/."""

    def render_block(block: re.Match[str]) -> str:
        renderer, *arguments = block["request"].split()
        return f"{block['start']}{RENDERERS[renderer](*arguments)}\n{block['end']}"

    return BLOCK_PATTERN.sub(render_block, page_text)


if __name__ == "__main__":
    record_workspace()
    for page in PAGES:
        write_text(page, render(page.read_text(encoding="utf-8")))
