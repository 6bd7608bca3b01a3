"""What the commands do, as plain functions that the command line and the Python API both call."""
