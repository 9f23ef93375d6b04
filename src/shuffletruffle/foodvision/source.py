"""FoodVision Mini, Daniel Bourke's subset of Food-101 (Bossard, Guillaumin and Van Gool), or a local replacement."""

import zipfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shuffletruffle.data.directory_walk import walk_directory
from shuffletruffle.data.download import RemoteFile, download_from_mirrors, get_cache_directory
from shuffletruffle.data.loading import is_image_name
from shuffletruffle.data.readers.directory.reader import is_table_name
from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256, hash_json

REPOSITORY = "https://github.com/mrdbourke/pytorch-deep-learning"
SHA256 = "5e9596fcc939a32996e59bbed8ec690ae39203bbcbc08292a92d44e4c4a27652"
CONTENT_DIGEST = "57c672ec606d3ad84d94f9edb7e5578ac308f267ed71f86e7e016abe188e6efd"  # Identifies a local copy.
# The commit is tried first, because the branch may change. Both downloads are verified against the same checksum.
REVISIONS = ["78ab367f8c9730fa4d0fab8edd13304d05ac6e10", "main"]
SOURCES = [[RemoteFile(f"{REPOSITORY}/raw/{revision}/data/pizza_steak_sushi.zip", SHA256)] for revision in REVISIONS]
DOWNLOAD_ADVICE = "Connect to the network, or set FOODVISION_PATH to a local zip file or directory."


def locate_photographs(local_path: Path | None) -> dict[str, Any]:
    """Find the images in `local_path`, a directory or a zip file. If it is None, download FoodVision Mini.

    Returns their directory as "folder", a digest of its files as "content", and whether they are FoodVision Mini as
    "public".
    """
    path = local_path or download_from_mirrors(SOURCES, DOWNLOAD_ADVICE)[0]
    if not path.exists():
        raise UserError(f"FOODVISION_PATH names {path}, which does not exist")
    directory = path if path.is_dir() else extract_archive(path)
    files = (file for file, _ in walk_directory(directory) if file.is_file())
    checksums = {str(file.relative_to(directory)): compute_sha256(file) for file in files}
    inputs = {name: checksum for name, checksum in checksums.items() if is_image_name(name) or is_table_name(name)}
    is_public = not local_path or hash_json(inputs) == CONTENT_DIGEST
    return {"folder": str(directory), "content": hash_json(checksums), "public": is_public}


def extract_archive(archive: Path) -> Path:
    """Extract the zip file `archive` into the download cache, unless it is there already, and return its directory."""
    directory = get_cache_directory() / f"photographs-{compute_sha256(archive)[:16]}"
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(dir=directory.parent) as temporary, zipfile.ZipFile(archive) as zip_file:
                staging = Path(temporary, "all")
                zip_file.extractall(staging)  # It strips `..` and leading slashes, and creates no symlinks.
                staging.replace(directory)
        except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise UserError(f"cannot unzip {archive}: {error}") from error
    return directory
