family: whisper
pretrained: openai/whisper-tiny
