import ast
import re
import subprocess
import sys

from tests.support.launching import ROOT


def test_the_core_never_imports_torch_and_the_report_shares_only_names():
    code = (
        "import importlib, pkgutil, sys, torch_otel, torch_otel.report.present.page\n"
        "assert 'torch_otel.capture.recorder' not in sys.modules\n"
        "for module in pkgutil.walk_packages(torch_otel.__path__, 'torch_otel.'):\n"
        "    module.name.endswith('__main__') or importlib.import_module(module.name)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_only_one_module_reads_another_objects_private_parts():
    """The core imports no torch, so any such part would be OpenTelemetry's."""
    public = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_current_frames"}
    public |= {"_getframe", "_exit", "_current_exceptions"}  # documented, as `_current_frames` is
    public |= {"_get_ddp_logging_data"}  # of the model that the user hands us
    public |= {"_initializing"}  # of Python's own import system
    found = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            name = None
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
                "self",
                "super()",
            ):
                name = node.attr
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
                name = str(getattr(node.args[1], "value", ""))
            if name and name not in public and re.fullmatch(r"_[A-Za-z]\w*", name):
                found.add(path.name)
    assert found == {"sdk_internals.py"}


def test_every_public_class_says_what_it_is_for():
    undocumented = [
        f"{path.name}: {node.name}"
        for folder in ("src", "instrumentors")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert undocumented == []
