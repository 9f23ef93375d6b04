"""Downloading files into the user's cache directory, with retries, mirrors and SHA-256 verification."""

from pathlib import Path
from typing import NamedTuple

import pooch
import requests

from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256
from shuffletruffle.progress import ProgressBar

RETRY_COUNT = 2
CONNECT_TIMEOUT_SECONDS = 3
READ_TIMEOUT_SECONDS = 15


class RemoteFile(NamedTuple):
    url: str
    sha256: str

    @property
    def path(self) -> Path:
        return get_cache_directory() / self.url.rpartition("/")[2]

    @property
    def is_cached(self) -> bool:
        return self.path.is_file() and compute_sha256(self.path) == self.sha256


def get_cache_directory() -> Path:
    """Return the directory of downloads, such as ~/.cache/shuffletruffle."""
    return Path(pooch.os_cache("shuffletruffle"))


def download_from_mirrors(mirrors: list[list[RemoteFile]], remedy: str) -> list[Path]:
    """Return the local paths of the files of the first of `mirrors` that succeeds, preferring a cached one.

    If all of them fail, the error lists each cause and ends with `remedy`.
    """
    cached_files = {remote for mirror in mirrors for remote in mirror if remote.is_cached}
    error_lines = []
    for mirror in sorted(mirrors, key=lambda mirror: not cached_files.issuperset(mirror)):
        try:
            return [remote.path if remote in cached_files else download_file(remote) for remote in mirror]
        except UserError as error:
            error_lines.append(f"\n  {error}")
    raise UserError(f"the download failed:{''.join(error_lines)}\n{remedy}")


def download_file(remote: RemoteFile) -> Path:
    """Download `remote` into the cache. The file appears there only if its checksum matches."""
    name = remote.path.name
    cache = pooch.Pooch(
        remote.path.parent, "", registry={name: remote.sha256}, urls={name: remote.url}, retry_if_failed=RETRY_COUNT
    )
    pooch.get_logger().setLevel("WARNING")

    def download_with_progress(url: str, output_file: str, _: pooch.Pooch) -> None:
        timeout = CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
        with ProgressBar(name, total=1) as progress:
            pooch.HTTPDownloader(progressbar=progress, timeout=timeout, chunk_size=2**18)(url, output_file, cache)

    try:
        return Path(cache.fetch(name, downloader=download_with_progress))
    except requests.RequestException as error:
        raise UserError(f"{remote.url}: {describe_request_error(error)}") from error
    except ValueError as error:
        raise UserError(f"{remote.url}: the checksum does not match") from error


def describe_request_error(error: requests.RequestException) -> str:
    """Return the root cause of `error` in a few words. Its own message nests those of several urllib3 exceptions."""
    if isinstance(error, requests.exceptions.ProxyError):
        return "the proxy failed. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection closed before the end of the file"
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code} {error.response.reason}"
    cause: BaseException = error
    while inner_cause := cause.__cause__ or cause.__context__:
        cause = inner_cause
    return getattr(cause, "strerror", None) or str(cause)
