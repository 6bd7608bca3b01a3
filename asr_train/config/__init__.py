"""From a command, config files and a stored run to a checked config."""
