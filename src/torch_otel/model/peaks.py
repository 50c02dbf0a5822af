"""Each accelerator's peak rate, from its maker's data sheet: dense BF16, or FP16 where it has none."""

from __future__ import annotations

import re

_TERAFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H20": 148,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H800 PCIE": 756,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX A6000": 154.85,
    "A40": 150,
    "A30": 165,
    "A10G": 70,
    "A10": 125,
    "V100 PCIE": 112,
    "V100": 125,
    "T4": 65,
    "MI355X": 2500,
    "MI325X": 1307,
    "MI300X": 1307,
    "MI250X": 191.5,
}
"""The first entry whose words are all in the device's name counts."""


def of(device_name: str) -> float | None:
    """Operations a second. None for an unknown device, and for a slice of one."""
    words = set(re.split(r"[\s/-]+", device_name.upper()))
    if "MIG" in words or re.search(r"-\d+[ABCQ]$", device_name.upper()):  # or a vGPU, as A10-4Q
        return None
    known = (tera for name, tera in _TERAFLOPS.items() if words.issuperset(name.split()))
    return next((tera * 1e12 for tera in known), None)
