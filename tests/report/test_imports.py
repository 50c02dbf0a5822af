import subprocess
import sys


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
