"""What loading a model gives, wherever it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from hwsim.models.dataset import Dataset
from hwsim.models.preprocess import Preprocessor
from hwsim.models.recipes import InputType
from hwsim.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedModel:
    """A model ready for inference. Only built-in models bring `data` and `calibration`."""

    module: nn.Module = field(repr=False)
    preprocess: Preprocessor | None = None
    class_names: Sequence[str] | None = field(default=None, repr=False)
    data: Dataset | None = None
    calibration: Dataset | None = None
    tokenizer: Tokenizer | None = None
    takes: InputType | None = None
    """Known if the model has one input and states its type."""
