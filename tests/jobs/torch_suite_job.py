"""Runs the distributed suite that ships in torch's wheel: torch_suite_job.py bare|TAP STRIDE

Its ranks are forked, where torch's own runner spawns them, so that torch is imported once.
"""

import multiprocessing
import os
import sys
import tempfile
import unittest

from scenarios import tell

import torch_otel

tap, stride = sys.argv[1], int(sys.argv[2])
os.environ.update(BACKEND="gloo", WORLD_SIZE="2", TEMP_DIR=tempfile.mkdtemp(dir="."))

from torch.testing._internal.distributed import distributed_test  # noqa: E402  (reads those)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, rank, test_name, *args, **kwargs):
        if tap != "bare":
            torch_otel.instrument(tap=tap, run_id=test_name)
        super()._run(rank, test_name, *args, **kwargs)


def outcome(name):
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    for _, trace in (*result.errors, *result.failures):
        print(name, trace)
    return "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"


names = unittest.TestLoader().getTestCaseNames(Suite)
tell("outcomes", {name: outcome(name) for name in names[::stride]})
