family: conv_ctc:ConvCtc
