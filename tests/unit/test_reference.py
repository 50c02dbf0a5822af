"""The reference matches the definitions, and links lead somewhere."""

import re
import subprocess

import pytest
import yaml

from tests.support.launching import ROOT
from torch_otel.model import names, settings

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
REFERENCE = (ROOT / "docs" / "telemetry.md").read_text()


def test_the_reference_has_every_metric_as_it_is_defined():
    documented = re.findall(
        r"^\| `([\w.]+)` \| (histogram|counter|up-down counter|gauge) \| `(.*?)` \| (.*?) \|",
        REFERENCE,
        re.M,
    )
    assert documented == [metric[:4] for metric in (*names.METRICS, *names.VERDICT_METRICS)]


def is_documented(name, text):
    """Whether `text` has this very name in backticks.

    A name that ends in a dot is a prefix. It needs a `<placeholder>` or a name after it, or to head
    a table of the names under it.
    """
    if name.endswith(".") and f"| `{name}` + |" in text:
        return True
    rest = r"(<\w+>|\w+)(\.(<\w+>|\w+))*" if name.endswith(".") else ""
    return re.search(f"`{re.escape(name)}{rest}`", text) is not None


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("a.group", "`a.group`", True),
        ("a.group", "`a.group_size`, `a.group.size`, `b.a.group`", False),
        ("a.items.", "`a.items.<unit>`", True),
        ("a.items.", "`a.items.samples`", True),
        ("a.items.", "| `a.items.` + | Meaning |", True),
        ("a.items.", "`a.items`, `a.items.`, `a.items_seen`", False),
    ],
)
def test_a_longer_name_does_not_document_a_shorter_one(name, text, found):
    assert is_documented(name, text) == found


def test_the_docs_have_every_name_and_setting():
    text = REFERENCE + (ROOT / "docs" / "torchrec.md").read_text()
    defined = [
        value for name, value in vars(names).items() if name.isupper() and isinstance(value, str)
    ]
    assert [name for name in defined if not is_documented(name, text)] == []
    table = (ROOT / "docs" / "settings.md").read_text()
    in_words = {"run_id": "the attempt id", "peak_flops": "by the device's model"}
    for name, default in settings.Settings._field_defaults.items():
        assert (
            f"| `{name.upper()}` | {in_words[name] if default is None else f'`{default}`'} |"
            in table
        )


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_cluster_recipes_parse():
    recipes = ROOT / "collector-config" / "scale"
    assert subprocess.run(["bash", "-n", recipes / "job.sbatch"]).returncode == 0
    kinds = [each["kind"] for each in yaml.safe_load_all((recipes / "kubernetes.yaml").read_text())]
    assert kinds == ["DaemonSet", "Service", "Deployment", "Service", "StatefulSet", "Service"]
