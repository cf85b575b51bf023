"""The public search space, and the journal."""

import numpy as np
import optuna
import pytest

from sb3_mrm.zoo.search import open_journal, quota_params, suggest_quotas


def test_random_quotas_cover_the_simplex_evenly():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    shares = np.array([list(suggest_quotas(study.ask(), "abc").values()) for _ in range(1000)])
    assert shares.sum(axis=1) == pytest.approx(1, abs=1e-3)
    # Where one share is above a half is a quarter of the triangle.
    assert (shares > 0.5).mean(axis=0) == pytest.approx(0.25, abs=0.04)


def test_known_quotas_can_be_queued():
    trial = optuna.trial.FixedTrial(quota_params({"wall": 2, "ball": 2, 7: 1}))
    assert suggest_quotas(trial, ["wall", "ball", 7]) == {"wall": 0.4, "ball": 0.4, 7: 0.2}


def test_a_journal_cut_off_in_a_write_opens_and_grows(tmp_path):
    path = tmp_path / "journal"
    optuna.create_study(storage=open_journal(path), study_name="one").optimize(lambda trial: 1, 2)
    path.write_bytes(path.read_bytes() + b'{"op_code":4,"wor')
    (tmp_path / "journal.lock").touch()
    optuna.load_study(storage=open_journal(path), study_name="one").optimize(lambda trial: 1, 1)
    assert len(optuna.load_study(storage=open_journal(path), study_name="one").trials) == 3
