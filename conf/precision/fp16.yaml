# @package _global_
use_fp16: true
