"""A release's own resume, for a run that it did not resume with the bits of an unbroken one."""

import shutil

from release.running import start


def resume_here(stopped, words):
    shutil.copytree(stopped, ".", dirs_exist_ok=True)
    start(words)
