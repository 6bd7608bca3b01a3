"""The commands: their arguments, signals, allocator settings and exit statuses."""
