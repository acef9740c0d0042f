"""A pytest plug-in for a run that may be stopped at any moment.

It prints each failure at once, rather than at the end. It also appends the name of each test that passes to the file
that `PASSED` names, and deselects those that an earlier run has left there.
"""

import os
from pathlib import Path

PASSED = "ACTKIT_TEST_PASSED"
_EARLIER = "ACTKIT_TEST_PASSED_EARLIER"  # a count of lines, as xdist needs a worker that starts late to select the same


def _passed():
    return Path(os.environ[PASSED]).read_text().splitlines() if PASSED in os.environ else []


def pytest_configure(config):
    os.environ.setdefault(_EARLIER, str(len(_passed())))


def pytest_collection_modifyitems(items):
    earlier = set(_passed()[: int(os.environ[_EARLIER])])
    items[:] = [item for item in items if item.nodeid not in earlier]


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" in os.environ:  # a worker's reports reach the main process too
        return
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
    elif report.passed and report.when == "call" and PASSED in os.environ:
        with open(os.environ[PASSED], "a") as file:
            print(report.nodeid, file=file)
