import re
import subprocess
import sys
from importlib.metadata import requires

from tests.support.launching import ROOT


def test_only_the_command_line_loads_the_reports_libraries():
    code = (
        "import sys, torch_otel\n"
        "def loaded(): return {'jinja2', 'msgspec', 'rich', 'webencodings'} & sys.modules.keys()\n"
        "import opentelemetry.instrumentation.pytorch\n"
        "assert not loaded() and 'torch_otel.report' not in sys.modules\n"
        "import torch_otel.cli\n"
        "assert len(loaded()) == 4"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_what_the_docs_install_on_a_laptop_is_enough_to_read_a_run(tmp_path):
    line = re.search(r"--no-deps \. && pip install (.*)", (ROOT / "docs" / "report.md").read_text())
    needed = {
        re.match(r"[\w-]+", each)[0] for each in requires("opentelemetry-instrumentation-pytorch")
    }
    absent = [name.replace("-", ".") for name in needed - set(line[1].split())]
    assert "torch" in absent
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from torch_otel.cli import main; sys.exit(main())"
    )
    words = [
        "report",
        "--html",
        tmp_path / "page.html",
        ROOT / "tests" / "fixtures" / "format-1" / "earliest",
    ]
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert "is a straggler" in result.stdout, result.stderr
