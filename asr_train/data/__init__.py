"""From manifests to batches: index, selection, plan, partition and loader."""
