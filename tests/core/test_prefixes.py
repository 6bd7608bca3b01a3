"""Choosing weights by prefix."""

from asr_train.core.prefixes import has_prefix, plain_name


def test_prefixes_match_whole_components_without_wrappers():
    assert plain_name("module._orig_mod.llm._checkpoint_wrapped_module.module.weight") == "llm.module.weight"
    assert has_prefix("llm.weight", ["module.llm."])
    assert not has_prefix("llm_proj.weight", ["llm"])
