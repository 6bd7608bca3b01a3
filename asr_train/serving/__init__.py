"""A server for one model, with OpenAI's transcription protocol."""
