"""The fleet's pages in a real browser."""

import json
import re

import pytest

from tests.support.browser import open_page
from tests.support.serving import Server, ask, send, whole_run, widened

PHONE = 375
MEASURING = """<iframe src="page.html" style="width: %dpx; border: 0" onload="
  document.body.textContent = 'overflow ' +
    (this.contentDocument.documentElement.scrollWidth - this.contentWindow.innerWidth)"></iframe>"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("serve")) as started:
        yield started


def shown(url, folder):
    """What a browser makes of it. It must fit a phone, and load nothing from elsewhere."""
    (folder / "page.html").write_bytes(page := ask(url)[1])
    assert not re.search(rb"<script|<link|src=|url\(|@import|href=.(\w+:|/)", page)
    (folder / "phone.html").write_text(MEASURING % PHONE)
    options = "--dump-dom", "--allow-file-access-from-files"
    assert "overflow 0<" in open_page((folder / "phone.html").as_uri(), *options)
    return open_page(url, "--dump-dom")


def test_with_no_runs_and_then_with_1024_ranks(server, tmp_path):
    assert "None has come yet" in shown(server.url, tmp_path)
    body = widened(whole_run("wide", late=0.05, steps=30, size=1024, trace_first=0), 1024)
    assert ask(f"{server.url}/v1/traces", body, Content_Type="application/x-protobuf")[0] == 200
    assert server.ended("wide")["world_size"] == 1024
    (link,) = set(re.findall(r'href="(runs/[^"]+)"', ask(server.url)[1].decode()))
    assert re.search(r"<h1>Rank 1023 .* is a straggler", shown(f"{server.url}/{link}", tmp_path))


def test_with_500_runs_the_most_wasteful_and_the_worst_host_come_first(tmp_path):
    with Server(tmp_path) as server:
        send(server.url, whole_run("run", late=0.05))
        server.ended("run")
        server.kill()
        state = json.loads((server.out / "run" / "serve.state").read_text())
        for number in range(499):
            state["card"] |= {"run_id": "x" * 150 + str(number), "wasted_rank_seconds": number * 99}
            state["card"]["findings"][0]["hosts"] = [f"node{number % 7 % 5}"]
            (server.out / str(number)).mkdir()
            (server.out / str(number) / "serve.state").write_text(json.dumps(state))
        server.begin()
        page = shown(server.url, tmp_path)
    assert re.findall(r'<h3><a href="runs/(\w+)"', page)[:2] == ["498", "497"]
    assert (page.count("<section"), re.findall(r"<b>(node\d)", page)[0]) == (500, "node1")
