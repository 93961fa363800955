"""Serving the page to this machine alone."""

import socket
from collections.abc import Sequence
from types import FrameType
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from discreta.aquarius.serving.page import STYLE, THEME, build_page
from discreta.aquarius.serving.studio import Studio
from discreta.errors import DiscretaError

HOST = "127.0.0.1"
# With this, the browser would refuse a font or a script that a later gradio took from elsewhere.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise DiscretaError(
            f"cannot listen on port {port}: {reason}; choose another with --port"
        ) from error


def serve(studio: Studio, name: str, examples: Sequence[str], listener: socket.socket) -> None:
    """Print the page's address, and answer until a signal comes.

    gradio's own `launch` obeys variables that open a tunnel, and calls itself through any proxy.
    """
    app = FastAPI(openapi_url=None)
    # A site whose name has been pointed at this machine gets no answer.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    gr.mount_gradio_app(
        app,
        build_page(studio, name, examples),
        "/",
        theme=THEME,
        css=STYLE,
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        max_file_size=1,  # the page takes no uploads
    )

    mounted: Any = app.routes[-1]

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            studio.closed.set()
            super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            mounted.app.stop_event.set()  # ends the streams by which gradio sees visitors leave
            await super().shutdown(sockets)

    headers = [("Content-Security-Policy", _POLICY)]
    config = uvicorn.Config(app, log_level="warning", headers=headers, timeout_graceful_shutdown=5)
    print(f"Open http://{HOST}:{listener.getsockname()[1]} in a browser; Ctrl+C stops.", flush=True)
    Server(config).run([listener])
