"""OpenAI's Whisper, through transformers."""
