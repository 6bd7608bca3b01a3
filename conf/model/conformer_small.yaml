# Its sizes are the defaults of ConformerConfig.
family: conformer
