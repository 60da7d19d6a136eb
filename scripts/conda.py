"""Usage: conda.py FOLDER PACKAGE...

Makes FOLDER hold those packages of conda-forge and what they need, and no others.
"""

import asyncio
import os
import sys

import rattler


async def install(folder: str, packages: list[str]) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
    # Rattler cannot join its threads, and one still inside Python at shutdown aborts the process.
    os._exit(0)
