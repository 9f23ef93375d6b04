"""Options that several commands share."""

from typing import Annotated

from typer import Option

Trust = Annotated[bool, Option("--trust", help="Allow a saved model to run code from outside this project.")]
ShareImages = Annotated[bool, Option("--share-images", help="Include your own images, and the figures that show them.")]
