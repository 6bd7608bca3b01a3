#!/usr/bin/env bash
# Adds an attention decoder to the AN4 recipe's model, and compares the decoding methods. See README.md.
name=an4_decoding
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/decode.sh"
