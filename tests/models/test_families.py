"""The table of families."""

from types import SimpleNamespace

import pytest

from asr_train.core.errors import UserError
from asr_train.models import families
from asr_train.models.contract import ClassFamily, Origin
from asr_train.models.families.conformer import Conformer
from asr_train.models.families.creating import create_model, family_for, find_family
from asr_train.text.tokenizers import CharacterTokenizer


class NewFamily(ClassFamily):
    def runs(self, hub_config):
        return hub_config.model_type == "new"


FAMILY = NewFamily(Conformer)


def test_a_family_needs_only_its_entry_in_the_table(monkeypatch):
    hub_config = SimpleNamespace(model_type="new")
    assert family_for(hub_config) == families.GENERAL
    entry = families.BUILT_IN["conformer"]._replace(family=f"{__name__}:FAMILY")
    monkeypatch.setitem(families.BUILT_IN, "new", entry)
    assert family_for(hub_config) == "new"
    config = families.model_config({"family": "new", "layers": 1})
    model = create_model(config, CharacterTokenizer("ab"), Origin())
    assert isinstance(model, Conformer)
    assert model.config.layers == 1


def test_a_users_class_gets_a_family():
    family = find_family(f"{__name__}:Conformer")
    assert family.config_class is Conformer.config_class
    assert family.vocabulary_weights(None) == Conformer.vocabulary_weights
    assert family.own_tokenizer(None) is None
    with pytest.raises(UserError, match="no subclass of Recogniser named Origin"):
        find_family(f"{__name__}:Origin")
