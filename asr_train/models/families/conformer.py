"""The Conformer encoder under our heads."""

from asr_train.models.encoder_with_heads import EncoderWithHeads
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.encoders.conformer.encoder import ConformerEncoder


class Conformer(EncoderWithHeads):
    config_class = ConformerConfig
    encoder_class = ConformerEncoder
