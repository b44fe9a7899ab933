"""A test skips for what is missing, except in CI."""

import os
import shutil

import pytest

from helpers.sandbox import CRONS, is_real_root


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*names):
    """Go on only with these programs, or with `root` or `crons`."""
    path = os.environ["PATH"] + ":/usr/sbin"
    special = {"root": is_real_root(), "crons": CRONS.exists()}
    for name in names:
        if not (special[name] if name in special else shutil.which(name, path=path)):
            lacking(f"needs {name}")
