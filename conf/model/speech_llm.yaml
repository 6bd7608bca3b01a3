family: speech_llm
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
encoder: openai/whisper-tiny
