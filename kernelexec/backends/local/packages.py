"""A session's extra packages. A snapshot lists what was asked for, and a restore asks for the same in turn.

So the cache answers without a network, and a server's policy can be checked against names that it knows.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable

from kernelexec.backends.local.claimed import ClaimedSandbox
from kernelexec.backends.local.factory import SandboxFactory
from kernelexec.common.telemetry import ignoring
from kernelexec.common.threads import in_thread
from kernelexec.config import Settings
from kernelexec.config.packages import canonical_name
from kernelexec.errors import InputError, PackageError, SnapshotError
from kernelexec.result import Lost
from kernelexec.snapshots.manifest import MOST_INSTALLS, Manifest, Packages

_log = logging.getLogger(__name__)
_LANGUAGES = {"packages": "python", "r_packages": "r"}  # By the setting.


class SessionPackages:
    def __init__(self, sandbox: ClaimedSandbox, settings: Settings) -> None:
        self.installs = [Packages(packages=settings.packages, r_packages=settings.r_packages)]
        self._sandbox = sandbox
        self._settings = settings

    @property
    def pins(self) -> Packages:
        return Packages(**{setting: tuple(self._sandbox.shelf.pins(name)) for setting, name in _LANGUAGES.items()})

    async def add(self, wanted: Packages) -> None:
        asked = self._settings.replace(dict(wanted))
        before = self.pins
        if len(self.installs) >= MOST_INSTALLS:
            raise PackageError(f"A session can add packages {MOST_INSTALLS - 1} times. Name several at once.")
        # What has been added keeps its version, as it may be loaded.
        packages = asked.packages and (*self._settings.packages, *before.packages, *asked.packages)
        await self._put_in_force(packages, asked.r_packages and (*before.r_packages, *asked.r_packages))
        if self.pins != before:
            self.installs.append(Packages(packages=asked.packages, r_packages=asked.r_packages))

    async def _put_in_force(self, packages: Iterable[str], r_packages: Iterable[str]) -> None:
        shelf = self._sandbox.shelf
        sets = await self._sandbox.open_packages(
            self._settings.replace({"packages": packages, "r_packages": r_packages})
        )
        new_sets = {name: chosen for name, chosen in sets.items() if list(chosen.pins) != shelf.pins(name)}
        folders = {language: await in_thread(shelf.stock, chosen) for language, chosen in new_sets.items()}
        if "python" in folders:
            await self._sandbox.kernels.make_way_for(folders["python"])
        for language, chosen in new_sets.items():
            shelf.put_in_force(language, chosen)

    async def repeat(self, manifest: Manifest) -> list[Lost]:
        """Add what the saved session had added. `settings_with_packages_of` has seen to those that it opened with."""
        lost: list[Lost] = []
        for wanted in manifest.installs[1:]:
            try:
                await self.add(wanted)
            except (PackageError, InputError) as error:
                lost += _not_installed(wanted, error, is_same_image=manifest.image == self._sandbox.image_id)
        if self.pins != manifest.pins and self.installs[0] == manifest.installs[0]:
            with ignoring((PackageError, InputError), _log, "going back to a snapshot's versions of its packages"):
                await self._go_back_to(manifest.pins)
        return lost

    async def _go_back_to(self, saved: Packages) -> None:
        """Newer versions have come out. Only those that are here are pinned, so that the pins can add no package."""
        wanted = {}
        for setting, pins in self.pins:
            names = set(map(canonical_name, pins))
            asked = [requirement for install in self.installs for requirement in getattr(install, setting)]
            wanted[setting] = (*asked, *(pin for pin in getattr(saved, setting) if canonical_name(pin) in names))
        await self._put_in_force(**wanted)


async def settings_with_packages_of(
    manifest: Manifest, settings: Settings, factory: SandboxFactory
) -> tuple[Settings, list[Lost]]:
    """Add the packages that the saved session opened with. Where `settings` name one too, their version wins."""
    changes = {}
    for setting, saved in manifest.installs[0]:
        given = getattr(settings, setting)
        names = set(map(canonical_name, given))
        changes[setting] = (*given, *(requirement for requirement in saved if canonical_name(requirement) not in names))
    try:
        merged = settings.replace(changes)
        await factory.install_packages(merged)
    except (PackageError, InputError) as error:
        return settings, _not_installed(manifest.installs[0], error, is_same_image=manifest.image == factory.image.id)
    return merged, []


def _not_installed(wanted: Packages, error: Exception, *, is_same_image: bool) -> list[Lost]:
    if isinstance(error, InputError):
        raise SnapshotError(f"The snapshot names a package that is refused. {error}")
    if is_same_image:  # They did fit, so the fault will pass, and to go on would lose the variables that need them.
        raise error
    names = (*wanted.packages, *wanted.r_packages)
    return [Lost(None, f"the package {name}", "it could not be installed in this image") for name in names]
