# @package _global_
use_fp16: false
use_bf16: false
auto_precision: false
