"""The user's own arrays: the .npz file at `folder.path`, or the only one in that directory."""

from pathlib import Path

from shuffletruffle.data.sources.folder import UserFiles
from shuffletruffle.errors import UserError


class Npz(UserFiles):
    def locate_data(self, path: Path) -> Path:
        files = sorted(path.glob("[!.]*.npz")) if path.is_dir() else [path]
        if len(files) != 1 or not files[0].is_file():
            raise UserError(f"`folder.path` must name an .npz file, or a directory with one, and {path} is neither")
        return files[0]
