"""The build backend: setuptools, with a source distribution that holds all that git tracks."""

from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_sdist(config_settings=None):
    return ["setuptools-scm"]
