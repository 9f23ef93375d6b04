"""The settings of jigsaw solvers. They are separate from the solvers' code, so that other models need not import it."""

from typing import Annotated, Literal

from pydantic import Field

from shuffletruffle.params.base import Count, NonNegative, Positive, Settings, Width
from shuffletruffle.params.recipe import BatchSize


class SolverSettings(Settings):
    width: Annotated[int, Field(gt=0, le=4096)] = 128
    repairs: Annotated[int, Field(ge=0, le=1000)] = 4  # Refinement attempts for each uncertain arrangement.


class SolverRecipe(SolverSettings):
    """A model's `solver`: its architecture and its training hyperparameters."""

    epochs: Count
    batch_size: BatchSize
    lr: Positive
    weight_decay: NonNegative
    optimizer: Literal["adamw", "adam", "muon"] = "muon"

    @property
    def settings(self) -> SolverSettings:
        return SolverSettings(**self.model_dump(include=set(SolverSettings.model_fields)))


class BeamSettings(Settings):
    """The settings of the beam-search solver in models of format 1."""

    width: Width
    beam: Annotated[int, Field(gt=0, le=2**14)]
