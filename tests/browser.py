"""Headless Chromium, found on the PATH."""

import os
import shutil
import subprocess
import tempfile

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def browse(url, *options):
    """What Chromium prints. No name resolves, so that it reaches nothing but this host."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [chromium(), "--headless", *QUIET.split(), "--disable-sync", f"--user-data-dir={profile}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *["--no-sandbox"] * (os.geteuid() == 0)]
        return subprocess.run([*command, *options, url], capture_output=True, text=True, timeout=90, check=True).stdout
