"""Safe writing, and reading from disks and from remote stores."""
