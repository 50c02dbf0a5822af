"""The page in a real browser."""

import json
import re

from tests.support.browser import open_page
from tests.support.launching import command
from tests.support.recorded import EARLIEST as RUN


def test_the_page_shows_the_verdict_and_every_chart_with_nothing_fetched(tmp_path):
    page = tmp_path / "report.html"
    assert command("report", "--html", page, RUN).returncode == 0
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", page.read_text())
    shown = open_page(page.as_uri(), "--dump-dom")
    assert re.search(r"<h1>Rank 1 .* is a straggler", shown)
    assert shown.count('<rect class="lane"') == 2
    assert shown.count("<polyline") == 3
    warmth = [float(alpha) for alpha in re.findall(r"--heat\)/([\d.]+)", shown)]
    assert warmth.index(max(warmth)) == 6  # rank 1's data


def test_the_jobs_text_stays_text(tmp_path):
    nasty = "<img src=x onerror=document.title='run'>\x1b[31m"
    lines = "".join(path.read_text() for path in RUN.glob("*.traces.*"))
    for key in ("pytorch.run.id", "host.name", "pytorch.collective.group"):
        lines = re.sub(
            f'("{key}","value":{{"stringValue":)"[^"]*"', lambda m: m[1] + json.dumps(nasty), lines
        )
    (tmp_path / "data.jsonl").write_text(lines)
    printed = command("report", "--html", tmp_path / "page.html", tmp_path / "data.jsonl").stdout
    assert "\x1b" not in printed
    assert "\\x1b[31m" in printed
    shown = open_page((tmp_path / "page.html").as_uri(), "--dump-dom")
    assert "<img" not in shown
    assert "&lt;img" in shown
