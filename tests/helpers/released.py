"""The released program, taken from git's history, to run beside the present one."""

import shutil
import subprocess
import sys

from helpers.sandbox import REPO
from helpers.skipping import lacking

COMMITS = ("aad2d3e", "771ba22")


def program(box, commit=COMMITS[0]):
    """Install the released program in a box, and give its path."""
    if not shutil.which("git"):
        lacking("needs git")
    shown = subprocess.run(
        ["git", "-C", REPO, "show", f"{commit}:noexcuses.py"], capture_output=True
    )
    if shown.returncode:
        lacking(f"needs commit {commit}: {shown.stderr.decode().strip()}")
    folder = box.folder("released", 0o755)
    (folder / "noexcuses.py").write_bytes(shown.stdout)
    launcher = folder / "noexcuses"
    launcher.write_text(f"#!{sys.executable}\nfrom noexcuses import main\nmain()\n")
    launcher.chmod(0o755)
    return str(launcher)
