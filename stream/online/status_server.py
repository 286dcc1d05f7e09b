"""The status page, /health and /metrics over HTTP."""

import json
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from chirpwatch.stream.alerts.sky_map import SkyMap
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.online.event_page import render_event_page, render_sky_map, summarize_events
from chirpwatch.stream.online.health_monitor import HealthMonitor

logger = logging.getLogger(__name__)

DEFAULT_ADDRESS = "127.0.0.1:8750"

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")
_JSON, _HTML, _TEXT = "application/json", "text/html; charset=utf-8", "text/plain; charset=utf-8"


def _split_address(address: str) -> tuple[str, str]:
    host, colon, port = address.rpartition(":")
    return (host.strip("[]"), port) if colon and "]" not in port else (address.strip("[]"), "")


def _summarize_recent_events(monitor: HealthMonitor) -> dict[str, dict[str, str]]:
    records = monitor.dispatcher.index.recent_records if monitor.dispatcher else ()
    return summarize_events(list(records))


def _build_status(monitor: HealthMonitor, sky_maps: dict[str, SkyMap]) -> dict[str, Any]:
    """Return the heartbeat, with the segments and events that the page shows."""
    segments = {
        detector: [
            (to_seconds(item.start), to_seconds(item.end), item.state) for item in list(history)
        ]
        for detector, history in monitor.segments.items()
    }
    # The detectors are a part of the image's URL, so that the page loads an updated map.
    urls = [f"sky-maps/{quote(name)}?{''.join(item.detectors)}" for name, item in sky_maps.items()]
    events = list(reversed(_summarize_recent_events(monitor).values()))
    page = {"segments": segments, "events": events, "sky_map_urls": urls[-1:]}
    return monitor.build_heartbeat().model_dump(mode="json") | page


class _StatusServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, monitor: HealthMonitor) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.monitor, self.is_loopback = monitor, host in _LOOPBACK_NAMES
        super().__init__((host, port), _RequestHandler)

    def handle_error(self, *_: Any) -> None:
        logger.debug("A request failed", exc_info=True)


class _RequestHandler(BaseHTTPRequestHandler):
    server: _StatusServer
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self._build_response()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass

    def _build_response(self) -> tuple[HTTPStatus, str, bytes]:
        monitor = self.server.monitor
        host, _ = _split_address(self.headers.get("Host", "localhost"))
        # This prevents DNS rebinding, by which a web site could read the triggers.
        if self.server.is_loopback and host not in _LOOPBACK_NAMES:
            return HTTPStatus.FORBIDDEN, _TEXT, b"Use the name localhost.\n"
        sky_maps = monitor.dispatcher.sky_maps if monitor.dispatcher else {}
        match [unquote(part) for part in self.path.partition("?")[0].split("/")[1:]]:
            case ["events", name] if cells := _summarize_recent_events(monitor).get(name):
                return HTTPStatus.OK, _HTML, render_event_page(cells, name in sky_maps)
            case ["sky-maps", name] if name in sky_maps:
                return HTTPStatus.OK, "image/png", render_sky_map(sky_maps[name])
            case [""]:
                page = files(__package__).joinpath("templates/status.html").read_bytes()
                return HTTPStatus.OK, _HTML, page
            case ["status"]:
                return HTTPStatus.OK, _JSON, json.dumps(_build_status(monitor, sky_maps)).encode()
            case ["health"]:
                heartbeat = monitor.build_heartbeat()
                status = HTTPStatus.SERVICE_UNAVAILABLE if heartbeat.problems else HTTPStatus.OK
                return status, _JSON, heartbeat.model_dump_json().encode()
            case ["metrics"]:
                return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(monitor.metrics.registry)
        return HTTPStatus.NOT_FOUND, _TEXT, b"Try /, /health or /metrics.\n"


@contextmanager
def serve_status(address: str | None, monitor: HealthMonitor) -> Iterator[None]:
    """Serve on `address`, as HOST:PORT. With None, serve on the default if that port is free."""
    host, port = _split_address(address or DEFAULT_ADDRESS)
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"--listen takes HOST:PORT, not {address!r}")
    try:
        server = _StatusServer(host, int(port), monitor)
    except OSError as error:
        problem = f"cannot listen on {host}:{port}: {error.strerror}; specify another with --listen"
        if address:
            raise InputError(problem) from error
        logger.warning("No status page: %s", problem)
        yield
        return
    with server:
        threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
        url = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/"
        logger.info("The status page is at %s", url, extra={"fields": {"url": url}})
        try:
            yield
        finally:
            server.shutdown()
