import re
import subprocess
import sys
from importlib.metadata import requires

from tests.support.launching import ROOT
from tests.support.recorded import EARLIEST as RUN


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
    line = re.search(
        r"--no-deps \. && pip install (.*)", (ROOT / "docs" / "reference" / "report.md").read_text()
    )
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
        RUN,
    ]
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert "is a straggler" in result.stdout, result.stderr


def test_reading_needs_neither_torch_nor_the_sdk(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "grpc", "opentelemetry.sdk"]))
import torch_otel, torch_otel.cli
run = {str(RUN)!r}
assert torch_otel.load_report(run).steps == 12
for words in (["report", "--html", "a.html", "--perfetto", "a.json"], ["compare", run], ["watch", "--once"]):
    assert torch_otel.cli.main([*words, run]) == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
