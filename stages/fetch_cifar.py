"""Load and decode the images of the profile's data source."""

from dataclasses import replace
from pathlib import Path

from shuffletruffle.data.directory_walk import hash_directory_state
from shuffletruffle.data.source import AnySource
from shuffletruffle.params.data import Folder
from shuffletruffle.pipeline.stage import StageContext, StalePlanError, build_modified_error, run, write_output
from shuffletruffle.pipeline.user_images import hash_unwatched_images
from shuffletruffle.workspace import get_workspace

PLACEHOLDER_SETTINGS = Folder(path="images", test_share=0.2, seed=0)  # For sources that ignore `folder`.


def main(
    output_directory: Path,
    *,
    source: AnySource,
    folder: Folder | None,
    directory_hash: str | None,
    context: StageContext,
) -> None:
    """`directory_hash` is in the plan so that this stage reruns after changes to the images that DVC cannot detect."""
    if folder and context.repo and hash_unwatched_images(context.repo, folder.path) != directory_hash:
        raise StalePlanError(f"the files in {folder.path} keep changing")
    initial_hash = folder and hash_directory_state(get_workspace() / folder.path)
    with write_output(output_directory) as staging:
        dataset = source.load(folder or PLACEHOLDER_SETTINGS, get_workspace())
        replace(dataset, is_public=source.is_public).save(staging)
        if folder and initial_hash != hash_directory_state(get_workspace() / folder.path):
            raise build_modified_error(folder.path)


if __name__ == "__main__":
    run(main)
