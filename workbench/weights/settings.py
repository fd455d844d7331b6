"""Every choice of the `.wbk` encoder. None of them changes the format."""

import math
from dataclasses import dataclass

from workbench.core.errors import InputError, check_count


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A switch for each idea in docs/maths.md, and its constants, tuned on SmolLM2-135M."""

    feedback: bool = True  # later columns make up for earlier errors
    column_steps: bool = True  # columns that cost more get finer steps
    sensitivity: bool = True  # so do rows and matrices that matter more
    trellis: bool = True  # search for the best path; without it, take the nearest whole step
    low_rank: bool = True  # what an embedding's rows share is stored once

    block: int = 32  # columns rounded at once
    rate_price: float = 0.28  # draws a level towards zero, where it takes fewer bits
    least_variance: float = 0.5  # in half steps squared; a row with less rests from the trellis

    # Damping hedges against text unlike the calibration's. It adds to each variance these shares:
    own_damping: float = 0.015  # of itself
    few_tokens_damping: float = 1.5  # of itself, times inputs / tokens
    mean_damping: float = 3e-4  # of the mean variance
    # And to each sensitivity, these shares of their mean:
    row_damping: float = 0.2
    token_damping: float = 0.3  # in embeddings and heads, since other text brings other tokens

    calibration_tokens: int | None = None  # by default, as many as the model's shape needs
    weighted_share: float = 0.5  # how far a token counts by its gradient, a noisy estimate
    data_free_token_step: float = 0.5  # embeddings and heads need more bits than the rest

    def __post_init__(self) -> None:
        check_count("block", self.block)
        if self.calibration_tokens is not None:
            check_count("calibration_tokens", self.calibration_tokens)
        for name, value in vars(self).items():
            if not 0 <= (value or 0) < math.inf or (name == "weighted_share" and value > 1):
                raise InputError(f"{name} cannot be {value}")


DEFAULTS = Settings()
