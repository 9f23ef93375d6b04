"""Write an HTML report that compares the lineup's models, and its charts and tables as separate files."""

from pathlib import Path
from typing import Any

from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.files import read_json
from shuffletruffle.params.base import flatten_keys
from shuffletruffle.pipeline.stage import run, write_output
from shuffletruffle.privacy import REPORT_WITHOUT_IMAGES
from shuffletruffle.report.page import write_page, write_report
from shuffletruffle.report.published import PUBLISHED_ACCURACIES
from shuffletruffle.report.results import ModelResult, ReportData
from shuffletruffle.tracking.tracker import ModelOutputs, log_stage_results


def main(
    split_directory: Path,
    models_directory: Path,
    evaluations_directory: Path,
    pca_directory: Path,
    output_directory: Path,
    *,
    lineup: list[str],
    run_settings: dict[str, Any],
    protocol_settings: dict[str, Any],
) -> None:
    results = [ModelResult.read(models_directory / name, evaluations_directory / name) for name in lineup]
    source = run_settings["data"]["source"]
    summary = read_json(split_directory / "summary.json")
    notes = []
    if duplicate_count := summary["duplicates"]:
        notes.append(
            f"{duplicate_count:,} test images are identical to a training or validation image, "
            "which inflates every model's accuracy."
        )
    protocol = Protocol.parse(**protocol_settings)
    evaluation_settings = {
        "tests": protocol.tests,
        "shuffle_seed": protocol.seed,
        "repeats": protocol.repeats,
        "evaluation precision": "fp32",
    }
    report_data = ReportData(
        results,
        data_description=f"{source} (profile {run_settings['profile']})",
        protocol=protocol,
        main_tests=[f"p{size}" for size in run_settings["patch_sizes"]],
        image_names=list(map(str, range(len(results[0].predictions.clean.predicted)))),
        settings=flatten_keys(run_settings) | evaluation_settings,
        notes=notes,
        published=PUBLISHED_ACCURACIES if source == "cifar10" else {},
        pca_directory=pca_directory,
    )
    with write_output(output_directory) as staging:
        pages = [write_report(report_data, staging)]
        if not summary["public"]:
            pages.append(write_page(report_data, staging, staging / REPORT_WITHOUT_IMAGES, show_images=False))
        outputs = [ModelOutputs(models_directory / name, pages) for name in lineup]
        log_stage_results("report", staging, outputs, shared=True)
    print(f"The report is {output_directory / pages[0].name}")


if __name__ == "__main__":
    run(main)
