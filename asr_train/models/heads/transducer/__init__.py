"""The transducer (Graves, 2012), with a stateless predictor and the pruned loss (Kuang et al., 2022)."""
