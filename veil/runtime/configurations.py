"""The settings of each folder that this process works in, read again after a few seconds or an export."""

import os
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from veil.core.tasks import Place
from veil.settings.loading import Configuration, load

_FRESH_SECONDS = 5


class Configurations:
    def __init__(self, config: Configuration, place: Place, tell: Callable[[str], None]) -> None:
        self.place = place
        """Where the process was started."""
        self.initial = config
        """That of `place` as it was read at the start, before any detection of providers."""
        self._tell, self._told = tell, set[str]()
        self._read = {place: (config, time.monotonic())}
        self._loading = anyio.Lock(fast_acquire=True)

    async def get(
        self, place: Place | None = None, *, providers: bool = True, fresh: bool = False
    ) -> Configuration:
        """With the `providers` that were found, if the settings name none. Raises `SettingsError`."""
        place = place or self.place
        async with self._loading:
            now = time.monotonic()
            self._read = {p: entry for p, entry in self._read.items() if now - entry[1] < _FRESH_SECONDS}
            if fresh or (place in self._read and self._read[place][0].environ != os.environ):
                self._read.pop(place, None)
            config, read_at = self._read.get(place) or (await run_sync(_load, place), now)
            self.report(*config.warnings, withheld(config))
            if providers and not config.settings.providers:
                await run_sync(import_module, "veil.settings.detection")
                from veil.settings.detection import detect

                config, choice = await detect(config)
                self.report(choice)
            self._read[place] = config, read_at
        return config

    def report(self, *lines: str) -> None:
        """Tell the user, each line once."""
        for line in lines:
            if line and line not in self._told:
                self._told.add(line)
                self._tell(line)


def _load(place: Place) -> Configuration:
    settings_file = Path(place.settings_file) if place.settings_file else None
    return load(Path(place.cwd), settings_file=settings_file, trust=place.trust)


def withheld(config: Configuration) -> str:
    """What the user should know if the folder is not trusted, or nothing."""
    if not config.withheld:
        return ""
    return (
        f"This folder is not trusted, so these do not apply: {'; '.join(config.withheld)}. Run `veil trust`."
    )
