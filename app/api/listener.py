"""The API's socket."""

import socket
from ipaddress import ip_address

from hopmix.app.settings import Settings
from hopmix.models.errors import InputError


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit this. Without it a small frame can wait 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((host, port))
        require_key(listener, settings)
        listener.listen(2048)
    except (OSError, InputError) as error:
        listener.close()
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --host or --port"
        ) from error
    return listener


def require_key(listener: socket.socket, settings: Settings) -> None:
    if settings.api_key or settings.allow_keyless or listener.family == socket.AF_UNIX:
        return
    if not ip_address(host := listener.getsockname()[0]).is_loopback:
        raise InputError(
            f"other machines could reach {host}, so it needs a key: set HOPMIX_API_KEY, or "
            "HOPMIX_ALLOW_KEYLESS=1 if something else guards it"
        )


def address(listener: socket.socket) -> str:
    """A URL that reaches the socket from this machine."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
