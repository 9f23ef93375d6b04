"""shuffletruffle.lock, which pins the installed package. DVC cannot watch site-packages, so it watches this file."""

import json
from importlib.metadata import version

from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256, hash_json, list_files
from shuffletruffle.workspace import PACKAGE, PIN_FILE

UNHASHED_PREFIXES = ("template/",)  # Only a wheel has the project template.
SOURCE_SUFFIXES = (".py", ".json", ".html", ".css")


def describe_package() -> dict[str, str]:
    """Return the installed version and a digest of its source, which tells two commits of one version apart."""
    checksums = {
        name: compute_sha256(file)
        for name, file in list_files(PACKAGE).items()
        if name.endswith(SOURCE_SUFFIXES) and not name.startswith(UNHASHED_PREFIXES)
    }
    return {"version": version("shuffletruffle"), "source_digest": hash_json(checksums)[:12]}


def format_pin() -> bytes:
    """Return the content of a pin file for the installed package."""
    return f"{json.dumps(describe_package(), indent=2)}\n".encode()


def require_pinned_package() -> None:
    """Fail if the pipeline in the working directory pins another package than the installed one."""
    if not PIN_FILE.exists():  # A clone of this repository, whose library DVC watches directly.
        return
    try:
        pinned = dict(json.loads(PIN_FILE.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{PIN_FILE} is corrupt: {error}. `shuffletruffle upgrade` writes it again") from error
    installed = describe_package()
    if pinned != installed:
        raise UserError(
            f"{PIN_FILE} pins shuffletruffle {pinned.get('version')} (source {pinned.get('source_digest')}), but "
            f"{installed['version']} (source {installed['source_digest']}) is installed. "
            "Install the pinned package, or run `shuffletruffle upgrade` to use the installed one"
        )
