"""--cron: what users of other schedulers and of deploy tools bring along."""

import os
import signal

import pytest
from containers import Container
from sandbox import DEADLINE, NX, lines, until

pytestmark = pytest.mark.needs("root", "nsenter", "setpriv")


@pytest.fixture
def app(box):
    return Container(box)
