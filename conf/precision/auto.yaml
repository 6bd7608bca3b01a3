# @package _global_
auto_precision: true
