"""NeMo's `.nemo` files of FastConformers, which are Parakeet's architecture under other names. NeMo is not needed."""
