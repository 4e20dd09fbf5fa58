import pytest

from gpstudy.study.execution.planning import plan_tasks
from gpstudy.study.settings.config import read_study


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replicats = 5", "'replicats'; the nearest valid one is 'replicates'"),
        ("[[problems]]\nsigam = 1", "problem 1: unknown key 'sigam'.*'sigma'"),
        ("rho = 1", r"belongs in a \[\[problems\]\]"),
        ("[[problems]]\nseed = 1", "belongs above"),
        ('claims = ["equivalance"]', "nearest valid one is 'equivalence'"),
        ("[[problems]]\nsigma = -1", "sigma: .*greater than or equal to 0"),
        ("[[problems]]\nrho = nan", "rho: "),
        ("[[problems]]\nalpha = [2, 1]", "alpha: .*greater than 1"),
        ("seed = true", "seed: "),
        ("claims = []", "claims: "),
        ("seed = ", "not valid TOML.*line 1"),
        ('claims = ["power-law"]\n[[problems]]', "needs the power-law kernel"),
        ('models = ["mine.py"]', "mine.py"),
        ("[[problems]]\nn = 50000", "limited to 12,000"),
        ("[[problems]]\nsigma = 1e-12", "double precision"),
        ('[[problems]]\ninputs = "diabetes"\nn = 500', "only 442 rows"),
        ('[[problems]]\nname = "a"\n[[problems]]\nname = "a"', "two problems are named 'a'"),
    ],
)
def test_invalid_study_is_refused_during_planning(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text + "\n")
    with pytest.raises(ValueError, match=message):
        plan_tasks(read_study(tmp_path / "study.toml"))


def test_letter_case_and_byte_order_mark_are_ignored(tmp_path):
    (tmp_path / "study.toml").write_text('Seed = 3\r\n[[Problems]]\r\nKERNEL = "RBF"', "utf-8-sig")
    assert read_study(tmp_path / "study.toml") == read_study(
        {"seed": 3, "problems": [{"kernel": "rbf"}]}
    )


def test_fingerprint_changes_with_settings_data_and_model_source(tmp_path):
    data, model, file = tmp_path / "d.csv", tmp_path / "m.py", tmp_path / "study.toml"
    data.write_text("x,y\n1,2\n2,3\n")
    model.write_text("def build(problem): ...")
    file.write_text(
        'models = "m.py"\n[[problems]]\ndata = "d.csv"\ny = "y"\n'
        "lengthscale = 1\nrho = 2\nsigma = 1"
    )
    fingerprints = {plan_tasks(read_study(file)).fingerprint for _ in range(2)}
    for path, old, new in [
        (data, "3", "4"),
        (model, "...", "pass"),
        (file, "rho = 2", "rho = 3"),
        (file, "models", "draws = 9\nmodels"),
    ]:
        path.write_text(path.read_text().replace(old, new))
        fingerprints.add(plan_tasks(read_study(file)).fingerprint)
    assert len(fingerprints) == 5


def test_default_file_states_the_schema_defaults():
    assert read_study(None) == read_study({})


def test_claim_names_are_normalised_before_the_two_lists_are_intersected():
    study = {"claims": ["Views", "views"], "problems": [{"claims": "VIEWS"}]}
    plan = plan_tasks(read_study(study))
    assert plan.study.claims == ["views"]
    assert [task.claim for task in plan.tasks] == ["views"]


def test_unknown_claim_is_refused_with_its_location_before_numpy_is_imported(spawn, tmp_path):
    (tmp_path / "bad.toml").write_text('[[problems]]\nclaims = "veiws"')
    code = "from gpstudy.cli import main; print(main(['run', 'bad.toml']), 'numpy' in sys.modules)"
    stdout, stderr = spawn("-c", f"import sys; {code}").communicate()
    assert stdout == "2 False\n"
    assert "bad.toml: problem 1: claims: unknown claim 'veiws'" in stderr
