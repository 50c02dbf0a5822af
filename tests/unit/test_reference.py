"""The reference matches the definitions, and links lead somewhere."""

import re
import runpy
import subprocess

import pytest
import yaml

from tests.support.launching import ROOT, report
from tests.support.recorded import EARLIEST
from torch_otel.model import names, settings, step_table
from torch_otel.report import detectors
from torch_otel.report.detectors import correctness

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
REFERENCE = ROOT / "docs" / "reference"


def test_the_generated_parts_are_current():
    generator = runpy.run_path(str(REFERENCE / "generate.py"))
    stale = [
        page.name for page in generator["PAGES"] if generator["filled"](page) != page.read_text()
    ]
    assert stale == [], "run `make reference`"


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


def test_the_reference_has_every_name_setting_key_and_cause():
    text = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    defined = [
        value for name, value in vars(names).items() if name.isupper() and isinstance(value, str)
    ]
    defined += [*map(str.upper, settings.Settings._fields), *report(EARLIEST), *step_table.COLUMNS]
    defined += [*detectors.CAUSES, *correctness.CAUSES]
    assert [name for name in defined if not is_documented(name, text)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else ()
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_cluster_recipes_parse():
    recipes = ROOT / "collector-config" / "scale"
    assert subprocess.run(["bash", "-n", recipes / "job.sbatch"]).returncode == 0
    kinds = [each["kind"] for each in yaml.safe_load_all((recipes / "kubernetes.yaml").read_text())]
    assert kinds == ["DaemonSet", "Service", "Deployment", "Service", "StatefulSet", "Service"]
