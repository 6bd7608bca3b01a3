#!/usr/bin/env bash
# DPO against a Conformer's own wrong hypotheses. See README.md.
name=an4_dpo
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/improve.sh"
