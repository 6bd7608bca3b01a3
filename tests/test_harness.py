"""The usual test run is what users get, and its faults strike."""

from tests.support.harness import Run, assert_identical, compose_config


def test_the_usual_run_differs_from_the_default_only_in_size(tmp_path, train_set):
    default = compose_config([])
    usual = compose_config(Run(tmp_path, train_set).settings)
    assert (usual.model.family, usual.optim.name) == (default.model.family, default.optim.name) == ("conformer", "muon")
    assert usual.model.deep_subsampling
    assert default.model.deep_subsampling
    assert usual.model.ctc_weight == default.model.ctc_weight
    assert usual.model.features == default.model.features
    assert usual.decoding == default.decoding


def test_a_fault_strikes_the_built_in_family(tmp_path, train_set):
    unbroken = Run(tmp_path / "unbroken", train_set, "train.max_steps=4").train()
    run = unbroken.again(tmp_path / "run").train(fault="SIGTERM:2")
    assert run.steps() == [2]
    assert_identical(run.train(), unbroken)
