"""The metrics and files that a stage logs to a model's run. A manifest among its outputs lets them be restored."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from shuffletruffle.files import FileMap, compute_checksum, hash_json, list_files, read_json, write_json
from shuffletruffle.migrations.tracking import migrate_manifest_entry
from shuffletruffle.privacy import REPORT_WITHOUT_IMAGES, may_show_images
from shuffletruffle.tracking.provenance import Origin

MANIFEST_FILE = "tracked.json"


@dataclass
class StageResult:
    stage: str
    model_identity: tuple[str, str]
    origin: Origin | None  # Of the run that it belongs to. None, in release 0.1.0, means the training's run.
    stage_output: FileMap
    file_names: list[str]  # The files in `stage_output` that are about this model.
    metrics: dict[str, float] = field(default_factory=dict)
    is_shared: bool = False  # Whether it is about the whole lineup, as the report is.

    @property
    def files(self) -> FileMap:
        names = [name for name in self.file_names if name in self.stage_output]
        return {PurePosixPath(name).name: self.stage_output[name] for name in names}

    @cached_property
    def digest(self) -> str:
        return hash_json([self.metrics, {name: get_md5(file) for name, file in self.files.items()}])[:12]

    def select_files(self, *, with_images: bool) -> tuple[FileMap, list[str]]:
        """Return the files to upload, and the figures that are missing or, without `with_images`, withheld."""
        files = {name: file for name, file in self.files.items() if file.exists()}
        if not with_images:
            files = {name: file for name, file in files.items() if not may_show_images(name)}
        withheld_names = [name for name in self.files if name not in files and may_show_images(name)]
        if substitute := files.pop(REPORT_WITHOUT_IMAGES, None):
            files.setdefault("report.html", substitute)
        return files, withheld_names


def get_md5(file: Path) -> str:
    """Return the MD5 of `file`. In DVC's cache that is its path, so the file is not read."""
    return file.parent.name + file.name if file.parent.parent.name == "md5" else compute_checksum(file, "md5")


def write_manifest(output_directory: Path, results: list[StageResult]) -> None:
    """List `results` in `output_directory`, which holds their files."""
    entries = [
        {
            "fingerprint": result.model_identity[0],
            "weights_sha256": result.model_identity[1],
            "stage": result.stage,
            "origin": result.origin,
            "shared": result.is_shared,
            "metrics": result.metrics,
            "files": result.file_names,
        }
        for result in results
    ]
    write_json(output_directory / MANIFEST_FILE, entries)


def read_manifest(stage_output: FileMap) -> list[StageResult]:
    """Return the results that the manifest in `stage_output` lists."""
    return [
        StageResult(
            stage=entry["stage"],
            model_identity=(entry["fingerprint"], entry["weights_sha256"]),
            origin=entry["origin"] and Origin(*entry["origin"]),
            stage_output=stage_output,
            file_names=entry["files"],
            metrics=entry["metrics"],
            is_shared=entry["shared"],
        )
        for entry in map(migrate_manifest_entry, read_json(stage_output[MANIFEST_FILE]))
    ]


def list_workspace_results(pipeline: Path) -> list[StageResult]:
    """Return the results in the finished outputs under `plots/` in the directory `pipeline`."""
    directories = [manifest.parent for manifest in sorted(pipeline.glob(f"plots/**/{MANIFEST_FILE}"))]
    return [result for path in directories if path.suffix != ".partial" for result in read_manifest(list_files(path))]
