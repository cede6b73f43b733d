"""The one rule for proxies: a local address goes without, and any other as the environment says."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LOCAL_DOMAINS = (".localhost", ".local", ".docker.internal", ".containers.internal")


def proxy_for(url: str) -> str | None:
    """The proxy that a request to `url` goes through. Give it to a client that reads no variable itself.

    The variable for the URL's scheme comes before `ALL_PROXY`, and `NO_PROXY` before both.
    """
    host = _host(url)
    if is_local(url):
        return None
    from urllib.request import getproxies, proxy_bypass  # on macOS, these know the system's settings too

    proxies = getproxies()
    proxy = proxies.get(urlsplit(url).scheme) or proxies.get("all")
    if not proxy or proxy_bypass(urlsplit(url).netloc.rpartition("@")[2]):
        return None
    if any(_covers(entry.strip(), host) for entry in proxies.get("no", "").lower().split(",")):
        return None
    # GNOME writes socks://, which HTTP clients do not know.
    return proxy.replace("socks://", "socks5://") if "://" in proxy else f"http://{proxy}"


def is_local(url: str) -> bool:
    """Whether it is on this machine or a private network, by its spelling alone."""
    host = _host(url)
    try:
        return not ip_address(host).is_global
    except ValueError:
        return f".{host}".endswith(_LOCAL_DOMAINS)


def for_child(env: Mapping[str, str], *urls: str | None) -> dict[str, str]:
    """`env`, changed so that a program keeps the rule for loopback and for those of `urls` that are local."""
    changed = dict(env)
    given = {name.lower() for name, value in env.items() if value}
    local = [_host(url) for url in urls if url and is_local(url)]
    if not local and not given & {"http_proxy", "https_proxy", "all_proxy"}:
        return changed  # On macOS, any such variable hides the system's own proxy settings from Python.
    if "https_proxy" in given:
        # Programs that lack SOCKS fail on seeing it, even where it would not be used.
        changed = {name: value for name, value in env.items() if name.lower() != "all_proxy"}
    listed = [
        entry.strip() for name in ("no_proxy", "NO_PROXY") for entry in env.get(name, "").split(",") if entry
    ]
    hosts = [*listed, *_LOOPBACK, *local]
    # Most programs know the star only where it stands alone.
    direct = "*" if "*" in listed else ",".join(dict.fromkeys(hosts))
    return changed | {"no_proxy": direct, "NO_PROXY": direct}


def _host(url: str) -> str:
    try:
        return (urlsplit(url.strip()).hostname or "").rstrip(".")
    except ValueError:
        return ""


def _covers(entry: str, host: str) -> bool:
    """The forms in `NO_PROXY` that curl or Go know and urllib does not."""
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    return entry.startswith("*") and host.endswith(entry[1:])
