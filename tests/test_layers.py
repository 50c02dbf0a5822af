import subprocess
import sys


def test_the_core_never_imports_torch_and_the_report_shares_only_names():
    code = (
        "import importlib, pkgutil, sys, torch_otel, torch_otel.report.render.page\n"
        "assert 'torch_otel.capture.recorder' not in sys.modules\n"
        "for module in pkgutil.walk_packages(torch_otel.__path__, 'torch_otel.'):\n"
        "    module.name.endswith('__main__') or importlib.import_module(module.name)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
