"""PyInstaller finds the hooks in this folder through an entry point."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
