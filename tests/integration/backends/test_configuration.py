import json
import shutil
import subprocess
from pathlib import Path

from tests.support import programs
from tests.support.stack import CONFIG


def test_the_compose_file_is_valid_with_pinned_images_and_ports_on_loopback():
    plugin = shutil.which("docker") and subprocess.run(
        ["docker", "compose", "version"], capture_output=True
    )
    compose = (
        ["docker", "compose"]
        if plugin and plugin.returncode == 0
        else [programs.find("docker-compose")]
    )
    printed = subprocess.check_output(
        [*compose, "-f", CONFIG / "compose.yaml", "config", "--format", "json"]
    )
    services = json.loads(printed)["services"]
    assert sorted(services) == ["collector", "jaeger", "prometheus", "serve"]
    assert {port["host_ip"] for each in services.values() for port in each["ports"]} == {
        "127.0.0.1"
    }
    build = services.pop("serve")["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()
    for service in services.values():
        assert service["image"].partition(":")[2].count(".") == 2
        assert all(Path(volume["source"]).is_file() for volume in service["volumes"])


def test_the_alert_rules():
    cases = Path(__file__).with_name("rules_test.yaml")
    result = subprocess.run(
        [programs.find("promtool"), "test", "rules", cases], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
