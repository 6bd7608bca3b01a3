# Lets a run that was started under FSDP go on without it.
enabled: false
