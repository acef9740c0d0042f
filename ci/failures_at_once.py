"""A pytest plug-in that prints each failure's name and traceback at once, rather than at the end of the run."""

import os


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:  # a worker's reports reach the main process too
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
