"""The routes, and the server that runs them until a signal comes."""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from icefall_stable.decoding.transcribe.transcriber import Transcriber
from icefall_stable.errors import UserError
from icefall_stable.model.speed import tune_process
from icefall_stable.serve.access import HEALTH_PATH, Gate, Places, Refusal
from icefall_stable.serve.config import ServeConfig
from icefall_stable.serve.engine import Dropped, Engine
from icefall_stable.serve.live import MAX_MESSAGE_BYTES, Connection
from icefall_stable.serve.uploads import Uploads

logger = logging.getLogger(__name__)


def serve(transcriber: Transcriber, config: ServeConfig, bound: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in hand are answered.

    The model stays in the thread that loaded it. In another, OpenMP would start a second team of threads, and with
    more threads than cores it lets them fall asleep between any two operations.
    """
    library_log = logging.getLogger("uvicorn")
    library_log.handlers, library_log.propagate = logging.getLogger("icefall_stable").handlers[:], False
    tune_process().close()  # which goes on keeping freed memory, and leaves the arithmetic as `transcribe` has it
    engine, ended = Engine(transcriber), Future[None]()
    server = _Server(engine, config)

    def listen() -> None:
        try:
            server.run([bound])
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)
        engine.stop()

    with server.capture_signals():
        threading.Thread(target=listen, name="http", daemon=True).start()  # it must not outlive a model that fails
        engine.run()
    ended.result()


class _Server(uvicorn.Server):
    def __init__(self, engine: Engine, config: ServeConfig) -> None:
        self._name, self._connections = engine.transcriber.name, set[Connection]()
        super().__init__(
            uvicorn.Config(
                _application(engine, config, self._connections),
                lifespan="off",
                log_config=None,
                log_level="warning",  # below this it logs addresses, which may hold the key
                access_log=False,
                proxy_headers=False,
                ws_max_size=MAX_MESSAGE_BYTES,
                ws_per_message_deflate=False,
                ws_ping_interval=None,  # the answer would wait behind the audio of a client that sends ahead
            )
        )

    def handle_exit(self, sig: int, frame: Any) -> None:
        if self.should_exit and sig == signal.SIGINT:
            os._exit(130)  # cancelling the requests would close files that the model is reading
        self.should_exit = True

    async def startup(self, sockets: Any = None) -> None:
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        logger.info("Serving %s at http://%s:%d", self._name, f"[{host}]" if ":" in host else host, port)

    async def shutdown(self, sockets: Any = None) -> None:
        """uvicorn waits for requests, but would cut live streams off before their last words."""
        logger.info("Stopping, once the requests in hand are answered.")
        for listener in self.servers:
            listener.close()
        while self._connections:
            for connection in self._connections:
                connection.stop()
            await asyncio.sleep(0.05)
        await super().shutdown(sockets)


def _application(engine: Engine, config: ServeConfig, connections: set[Connection]) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its pages of documentation would load scripts from elsewhere
    places, uploads = Places(config.max_requests), Uploads(engine, config)
    model = {"id": engine.transcriber.name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    @app.get(HEALTH_PATH)
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": places.taken}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    async def transcriptions(request: Request) -> Response:
        with places.take():
            try:
                return await uploads.answer(request)
            except (ClientDisconnect, Dropped):
                return Response(status_code=400)
            except (Refusal, HTTPException):
                raise
            except Exception as error:
                logger.exception("A request failed.")
                raise Refusal(500, "internal_error", "The request failed. The server's log has the cause.") from error

    @app.websocket("/")
    async def live(socket: WebSocket) -> None:
        try:
            engine.transcriber.check_lattice("live audio")
        except UserError as error:
            raise Refusal(400, "unsupported_model", str(error)) from error
        with places.take():
            connections.add(connection := Connection(socket, engine))
            try:
                await connection.run()
            finally:
                connections.remove(connection)

    @app.exception_handler(HTTPException)
    async def in_their_form(_: Request, error: HTTPException) -> Response:
        return Refusal(error.status_code, "invalid_request", error.detail).response()

    app.add_route("/v1/audio/transcriptions", transcriptions, ["POST"])  # it has no dependencies to solve
    app.add_middleware(Gate, config=config)
    app.add_middleware(CORSMiddleware, allow_origins=config.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app
