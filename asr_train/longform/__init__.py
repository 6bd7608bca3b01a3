"""Long audio, a window at a time: planning and joining training windows, and timed decoding."""
