"""The Conformer encoder under our heads."""

from asr_train.models.contract import ClassFamily
from asr_train.models.encoder_with_heads import EncoderWithHeads
from asr_train.models.encoders.base import Encoder
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.encoders.conformer.encoder import ConformerEncoder
from asr_train.models.encoders.conformer.streaming import StreamingConformerEncoder


class Conformer(EncoderWithHeads):
    config_class = ConformerConfig
    encoder_class = ConformerEncoder

    def build_encoder(self) -> Encoder:
        if self.config.streaming:
            return StreamingConformerEncoder(self.config)
        return super().build_encoder()


FAMILY = ClassFamily(Conformer)
