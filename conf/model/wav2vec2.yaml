family: wav2vec2
pretrained: facebook/wav2vec2-base-960h
