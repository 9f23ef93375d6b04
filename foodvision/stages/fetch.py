"""Locate the images at FOODVISION_PATH, or download them if it is unset."""

from pathlib import Path

from shuffletruffle.files import write_json
from shuffletruffle.foodvision.source import locate_photographs
from shuffletruffle.pipeline.private_outputs import update_push_flags
from shuffletruffle.pipeline.stage import StageContext, run
from shuffletruffle.pipeline.user_images import exclude_with_link_targets
from shuffletruffle.workspace import get_project, path_from_environment


def main(output_path: Path, *, context: StageContext) -> None:
    local_path = path_from_environment("FOODVISION_PATH", get_project())
    source = locate_photographs(local_path)
    if local_path:
        exclude_with_link_targets(local_path)
    if context.repo:
        update_push_flags(context.repo, is_public=source["public"])
    write_json(output_path, source)


if __name__ == "__main__":
    run(main)
