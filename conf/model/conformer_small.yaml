# A small Conformer as published, with the defaults of ConformerConfig.
family: conformer
