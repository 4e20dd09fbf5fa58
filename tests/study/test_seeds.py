import hashlib
from dataclasses import dataclass, replace

from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.settings.config import read_study
from gpstudy.study.settings.setting import Setting


def build_task(**problem):
    return plan_tasks(read_study({"claims": "views", "seed": 7, "problems": [problem]})).tasks[0]


def test_task_seed_matches_its_recorded_value():
    # If this changes, every user's study draws other numbers.
    identity = hashlib.sha256(b"""('views', 'A', '{"n": 9, "sigma": 0.5}', None)""").hexdigest()
    seed = int(hashlib.sha256(f"(7, '{identity}')".encode()).hexdigest()[:15], 16)
    assert build_task(name="A", sigma=0.5, n=9).seed == seed
    assert seed == 223277098153707357


def test_stating_a_default_does_not_change_the_seed():
    assert build_task(n=9).seed == build_task(n=9, kernel="matern32", rho=1.3).seed
    assert build_task(n=9).seed != build_task(n=9, rho=1).seed


def test_new_setting_field_changes_the_seed_only_at_a_non_default_value():
    @dataclass(frozen=True)
    class ExtendedSetting(Setting):
        new_field: int = 1

    old = build_task(n=9)
    seeds = [
        replace(old, point=replace(old.point, setting=ExtendedSetting(n=9, new_field=x))).seed
        for x in (1, 2)
    ]
    assert seeds[0] == old.seed
    assert seeds[1] != old.seed
