import pytest

from tests.support.launching import report


@pytest.mark.parametrize(
    ("demo", "expected"),
    [
        ("straggler", {"kind": "straggler", "ranks": [1], "cause": "data"}),
        ("input-bound", {"cause": "input"}),
        ("hang", {"pattern": "uneven_data"}),
        ("pipeline", {"cause": "pipeline_bubble"}),
    ],
)
def test_each_demo_gets_its_diagnosis(run_of, demo, expected):
    summary = report(run_of(f"demo_{demo}").out)
    found = summary["findings"] + summary["bottlenecks"]
    assert expected in [{key: each.get(key) for key in expected} for each in found]
