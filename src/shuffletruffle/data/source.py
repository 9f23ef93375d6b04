"""The base class of data sources."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import SerializeAsAny

from shuffletruffle.data import sources
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.params.base import Count, Settings
from shuffletruffle.params.data import Folder
from shuffletruffle.params.registry import create_subclass_validator


class Source(Settings):
    """The settings under a profile's `data`. Each module in `sources/` defines a subclass."""

    pool_size: ClassVar[int | None] = None  # The number of training and validation images, if known before loading.
    reads_user_data: ClassVar[bool] = False  # Whether the images are the user's own, at `folder.path`.
    is_public: ClassVar[bool] = False  # Whether the images are a published data set, and so may be shared.

    source: str
    image_size: Count

    def load(self, folder_settings: Folder, project: Path) -> Dataset:
        """Return the data set. `folder_settings` locates the user's files, relative to the directory `project`."""
        raise NotImplementedError


AnySource = Annotated[SerializeAsAny[Source], create_subclass_validator(sources, "source")]
