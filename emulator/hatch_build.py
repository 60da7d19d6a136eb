"""Tags the wheel for the platform that build.rs links for. It holds no Python module."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(pure_python=False, tag="py3-none-manylinux_2_28_x86_64")
