"""Safe writing, and reading from disks and object stores."""
