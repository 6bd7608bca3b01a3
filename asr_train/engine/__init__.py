"""How a step is computed: processes, precision and sharding."""
