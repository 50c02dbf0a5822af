import sys

import pytest

from torch_otel.capture import guard


def test_the_guard_logs_once_and_switches_off_what_keeps_failing(caplog):
    calls = []

    @guard.guarded
    def broken():
        calls.append(1)
        raise ValueError

    guard.reset()
    assert [broken() for _ in range(20)] == [None] * 20
    assert (len(calls), len(caplog.records)) == (guard.FAULTS_IN_A_ROW, 1)
    with pytest.raises(SystemExit):
        guard.guarded(lambda: sys.exit())()
    guard.reset()
