# @package _global_
use_bf16: true
