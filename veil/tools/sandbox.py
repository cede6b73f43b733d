"""Confines a command: with bubblewrap on Linux, with sandbox-exec on macOS."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from anyio.abc import Process, TaskGroup, TaskStatus

from veil.core.errors import SettingsError
from veil.core.tools import Confinement, ToolContext

OFFER = "In a sandbox, commands run without asking: they can write only in the project, and have no network."

_ISOLATED = (
    *("--unshare-all", "--die-with-parent", "--cap-drop", "ALL"),
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"),
    # A read-only mount does not stop a connection to a socket, and these hold Docker's, D-Bus's and tmux's.
    *("--tmpfs", "/tmp", "--tmpfs", "/run", "--setenv", "TMPDIR", "/tmp"),
)
_NEEDED_FROM_RUN = ("/etc/resolv.conf", "/run/current-system")
_FOLDERS = "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin"
"""Where to look. PATH may lead through a folder that confined commands can write to."""
_MACOS = sys.platform == "darwin"
_USER_SERVICES = ("system.opendirectoryd.libinfo", "system.opendirectoryd.membership", "bsd.dirhelper")
"""They tell a program on macOS who its user is, and where that user's temporary folder is."""
_NETWORK_SERVICES = ("SystemConfiguration", "networkd", "trustd", "ocspd", "SecurityServer")
"""They give it the network's settings, and check certificates."""


def require() -> None:
    """Raises `SettingsError` unless a sandbox really starts on this machine."""
    _program()


def available() -> bool:
    try:
        require()
    except SettingsError:
        return False
    return True


class Loopback:
    """A network with only a loopback device, in which one session's commands can reach its servers."""

    def __init__(self) -> None:
        self._holder: Process | None = None
        self._entrance: list[str] = []

    async def open(self, group: TaskGroup, context: ToolContext) -> None:
        """For as long as the group lasts. Raises `SettingsError` if this machine cannot."""
        if not self.entrance() and not _MACOS:
            await group.start(self._hold, context)

    def entrance(self) -> list[str]:
        """What to put before a command line to run it there, or nothing if it is not open."""
        return self._entrance if self._holder and self._holder.returncode is None else []

    async def _hold(self, context: ToolContext, task_status: TaskStatus[None]) -> None:
        if (nsenter := shutil.which("nsenter", path=_FOLDERS)) is None:
            raise SettingsError("a background command in the sandbox needs nsenter. Install util-linux.")
        options = ["--unshare-user", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
        argv = [_program(), *options, "--", "/bin/sh", "-c", "echo $$; read end"]
        async with context.children.spawn(argv, cwd=Path("/"), env={}, stderr=subprocess.STDOUT) as holder:
            assert holder.stdout is not None
            said = (await anext(holder.stdout, b"")).decode(errors="replace").strip()
            if said.isdigit():
                self._holder = holder
                self._entrance = [nsenter, f"--target={said}", "--user", "--net", "--preserve-credentials"]
                task_status.started()
                await holder.wait()
                return
        raise SettingsError(f"the sandbox cannot make a network for the session: {said}")


def confine(
    argv: Sequence[str], confinement: Confinement, context: ToolContext, loopback: Loopback | None = None
) -> list[str]:
    """The command line that runs `argv` in the sandbox."""
    if _MACOS:
        return [_program(), *seatbelt_options(confinement, context.root), "--", *argv]
    entrance = loopback.entrance() if loopback and not confinement.network else []
    network = ["--share-net"] if confinement.network or entrance else []
    return [*entrance, _program(), *_ISOLATED, *network, *_mounts(confinement, context), "--", *argv]


def _program() -> str:
    name = "sandbox-exec" if _MACOS else "bwrap"
    program = shutil.which(name, path=_FOLDERS)
    if program is None:
        advice = (
            "Restore it in /usr/bin" if _MACOS else "Install bubblewrap with the system's package manager"
        )
        raise SettingsError(
            f"The settings ask for a sandbox, and {name} is not installed. "
            f'{advice}, or set sandbox.mode to "off".'
        )
    _try(program)
    return program


@cache
def _try(program: str) -> None:
    options = seatbelt_options(Confinement((), network=False), Path("/")) if _MACOS else _ISOLATED
    argv = [program, *options, "--", "/bin/sh", "-c", ":"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env={}, check=False)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        advice = (
            "macOS allows no sandbox inside another, so start Veil from an ordinary terminal"
            if _MACOS
            else "Allow user namespaces on this machine or container"
        )
        raise SettingsError(
            f"The settings ask for a sandbox, and it cannot start: {reason}. "
            f'{advice}, or set sandbox.mode to "off".'
        )


def _real(paths: Iterable[Path | str]) -> list[Path]:
    """Resolved, with parents before their children."""
    return sorted({Path(os.path.realpath(path)) for path in paths})


def _mounts(confinement: Confinement, context: ToolContext) -> list[str]:
    options: list[str] = []
    writable = [path for path in _real(confinement.writable) if path.exists()]

    def mount(kind: str, paths: Iterable[Path]) -> None:
        options.extend(word for path in paths for word in (kind, str(path), str(path)))

    mount("--ro-bind-try", _real([context.root, context.cwd, *filter(os.path.exists, _NEEDED_FROM_RUN)]))
    mount("--bind", writable)
    protected = sorted(
        {_anchor(path, writable) for path in _real(confinement.protected) if _inside(path, writable)}
    )
    masked = [path for path in _real(confinement.masked) if path.exists()]
    # A mount point cannot be renamed, so no folder above a guarded path can be swapped for another.
    above = {parent for path in (*protected, *masked) for parent in path.parents}
    mount("--bind", sorted(path for path in above if _inside(path, writable) and path not in writable))
    mount("--ro-bind", protected)
    for path in masked:
        if not any(parent in masked for parent in path.parents):
            folder = ["--tmpfs", str(path), "--remount-ro", str(path)]
            options += folder if path.is_dir() else ["--ro-bind", "/dev/null", str(path)]
    return [*options, "--chdir", str(context.cwd.resolve())]


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _anchor(path: Path, writable: Sequence[Path]) -> Path:
    """What to mount read-only for `path`. One that is missing is guarded by way of the folder above it."""
    while not path.exists():
        if path.parent in writable:
            path.mkdir(exist_ok=True)
        else:
            path = path.parent
    return path


def seatbelt_options(confinement: Confinement, root: Path) -> list[str]:
    """sandbox-exec's options. Later rules win, and paths go in as parameters, so none needs quoting."""
    parameters: list[str] = []

    def rules(action: str, paths: Iterable[Path | str], match: str = "subpath") -> Iterable[str]:
        for path in _real(paths):
            name = f"P{len(parameters) // 2}"
            parameters.extend(("-D", f"{name}={path}"))
            yield f'({action} ({match} (param "{name}")))'

    guarded = _real([*confinement.protected, *confinement.masked])
    profile = [
        "(version 1) (deny default)",
        "(allow file-read* process-exec process-fork sysctl-read ipc-posix* pseudo-tty)",
        "(allow signal process-info* (target same-sandbox))",
        *(f'(allow mach-lookup (global-name "com.apple.{name}"))' for name in _USER_SERVICES),
        '(allow file-write* file-ioctl (regex #"^/dev/(null|zero|fd/|ptmx|ttys)"))',
        # Here-documents and compilers need these. A project that lies in one stays as the settings say.
        *rules("allow file-write*", ["/tmp", tempfile.gettempdir()]),
        *rules("deny file-write*", [root]),
        *rules("allow file-write*", confinement.writable),
        *rules("deny file-write-unlink", (parent for path in guarded for parent in path.parents), "literal"),
        *rules("deny file-write*", guarded),
        *rules("deny file-read*", [*confinement.masked, Path.home() / "Library/Keychains"]),
    ]
    if confinement.network:
        profile += [
            '(allow system-socket) (allow network* (local ip "*:*") (remote ip "*:*"))',
            '(allow network-outbound (literal "/private/var/run/mDNSResponder"))',
            *(f'(allow mach-lookup (global-name-prefix "com.apple.{name}"))' for name in _NETWORK_SERVICES),
        ]
    return ["-p", "\n".join(profile), *parameters]
