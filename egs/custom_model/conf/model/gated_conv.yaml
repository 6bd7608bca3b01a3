family: gated_conv:GatedConv
