"""The `text` settings."""

from dataclasses import dataclass, fields
from typing import Literal

from asr_train.text.normalise import Normaliser


@dataclass(frozen=True)
class TextConfig(Normaliser):
    style: Literal["auto", "given"] = "auto"

    @property
    def normaliser(self) -> Normaliser:
        """The settings that a model keeps."""
        return Normaliser(**{each.name: getattr(self, each.name) for each in fields(Normaliser)})

    @property
    def follows_the_model(self) -> bool:
        """Whether the starting model supplies the style that labels lack. Settings that fix a style come first."""
        return self.style == "auto" and self.case == "keep" and not self.remove_punctuation
