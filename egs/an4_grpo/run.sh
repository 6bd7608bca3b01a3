#!/usr/bin/env bash
# GRPO on a Conformer, with the word error rate as its reward. See README.md.
name=an4_grpo
source "$(dirname "$0")/../common.sh"
export PYTHONPATH="$recipe${PYTHONPATH:+:$PYTHONPATH}" # for objective.reward=domain_terms:reward

source "$checkout/egs/an4/improve.sh"
