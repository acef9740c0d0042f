"""Importing this points the code cache at a temporary folder, which xdist's workers and other processes inherit."""

import atexit
import os
import shutil
import tempfile

if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["ACTKIT_CACHE"] = folder = tempfile.mkdtemp(prefix="actkit-code-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
