"""Headless Chromium."""

import os
import subprocess
import tempfile

from tests.support import programs


def open_page(url, *options):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--hide-scrollbars"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    with tempfile.TemporaryDirectory() as profile:
        words = [
            programs.find("chromium", "google-chrome"),
            *flags,
            f"--user-data-dir={profile}",
            *options,
            url,
        ]
        return subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
