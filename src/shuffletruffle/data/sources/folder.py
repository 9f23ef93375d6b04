"""The user's own files at `folder.path`, in any format that the readers support."""

from pathlib import Path

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.directory_walk import is_visible
from shuffletruffle.data.source import Source
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import FROM_DIRECTORIES, Folder
from shuffletruffle.params.inputs import Framing


class UserFiles(Source):
    reads_user_data = True

    def load(self, folder_settings: Folder, project: Path) -> Dataset:
        # Reading params.yaml imports this module, which must not need the image decoders on Python 3.12 either.
        from shuffletruffle.data.folder import read_folder

        path = self.locate_data(project / folder_settings.path)
        framing = Framing(size=self.image_size, resize=self.image_size)
        if folder_settings.labels and folder_settings.labels != FROM_DIRECTORIES:
            folder_settings = folder_settings.model_copy(
                update={"labels": str(locate_labels(folder_settings.labels, path, project))}
            )
        return read_folder(path, framing, folder_settings.test_share, folder_settings.seed, options=folder_settings)

    def locate_data(self, path: Path) -> Path:
        """Return the file or directory to read for `path`, the value of `folder.path`. Subclasses may narrow it."""
        return path


def locate_labels(name: str, root: Path, project: Path) -> Path:
    """Resolve the table `name` against `root` or `project`. It must be in `root`, since DVC tracks only that."""
    for path in (root / name, project / name):
        if path.is_file() and path.is_relative_to(root) and all(map(is_visible, path.relative_to(root).parts)):
            return path.absolute()
    raise UserError(f"params.yaml: folder.labels: {name} must be a file in {root}, so that DVC sees its edits")
