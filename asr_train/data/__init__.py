"""From manifests to batches: index, selection, plan, deal and loader."""
