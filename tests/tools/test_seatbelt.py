"""The macOS profile, read as sandbox-exec would: the last rule that matches wins."""

import re
import tempfile
from pathlib import Path

from veil.core.tools import Confinement
from veil.tools.sandbox import seatbelt_options


def may_write(options, path):
    folders = dict(option.split("=", 1) for option in options[3::2])
    rules = re.findall(r'\((allow|deny) file-write\* \(subpath \(param "(\w+)"', options[1])
    return ["deny", *(verdict for verdict, name in rules if path.is_relative_to(folders[name]))][
        -1
    ] == "allow"


def test_the_temporary_folder_is_writable_but_not_a_read_only_project_in_it():
    temporary = Path(tempfile.gettempdir()).resolve()
    root = temporary / "project"
    options = seatbelt_options(Confinement((root / "build",), network=False), root)
    assert may_write(options, temporary / "cc1.o") and may_write(options, root / "build/a.o")
    assert not may_write(options, root / "main.c") and not may_write(options, Path("/etc/hosts"))


def test_the_services_for_tls_come_only_with_the_network(project):
    offline, online = (seatbelt_options(Confinement((), network=on), project)[1] for on in (False, True))
    assert "SecurityServer" in online and "SecurityServer" not in offline
