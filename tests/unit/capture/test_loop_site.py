import sys

import pytest

from torch_otel.capture.system import loop_site

TRAIN = "def train():\n for _ in range(2): step()\n"


@pytest.mark.parametrize(
    ("cells", "has_left"),
    [
        (["for _ in range(2): step()\nlook()"], True),
        (["for _ in range(2): step()", "look()"], True),
        (["for _ in range(2): step()\nwhile True:\n look(); break"], True),
        ([TRAIN + "train()\nlook()"], True),
        (["for _ in range(2):\n try: step()\n except OSError: pass\nlook()"], True),
        (["for n in range(2):\n step()\n look()"], False),
        (["for n in range(2):\n step()\n exec('look()')"], False),  # as an import does
        (["for n in range(2):\n n and look()\n n or step()"], False),
        (["for n in range(2):\n try: step(); 1 / 0\n except Exception: look()"], False),
        ([TRAIN + "for epoch in range(2):\n train()\n look()"], False),
        (["def steps():\n while True: yield step()\nfor _ in zip(steps(), 'a'): look()"], False),
    ],
)
def test_a_thread_has_left_its_loop_if_no_path_leads_back(cells, has_left):
    seen = {}
    scope = {
        "step": lambda: seen.update(site=loop_site.here()),
        "look": lambda: seen.update(left=loop_site.has_left(seen["site"], sys._getframe())),
    }
    for cell in cells:
        exec(cell, scope)
    assert seen["left"] == has_left
