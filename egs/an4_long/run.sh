#!/usr/bin/env bash
# The AN4 recipe with more time, consistency-regularised CTC and a language model. See README.md.
name=an4_long
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/decode.sh"
