"""Answer a file of requests in OpenAI's batch format. The same command resumes after a kill."""

import argparse
import asyncio
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from foveal.cli.batch.journal import Journal, Row, encode_row
from foveal.cli.batch.requests import BatchRequest, read_requests
from foveal.cli.flags import add_flags, option, read_settings
from foveal.config.kinds import COUNT
from foveal.config.settings import ServerSettings, Settings, flag
from foveal.errors import ConfigError, brief

if TYPE_CHECKING:
    import httpx

_USUAL_CONCURRENCY = 16
_WAITS = (1, 2, 4, 8, 16, 30)  # seconds before each new try, while a server is full or restarting
_BUSY = (429, 502, 503, 504)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i FILE -o FILE [--server URL] [options]"
    add = parser.add_argument
    add("-i", "--input-file", required=True, type=Path, metavar="FILE", help="The requests.")
    add(
        "-o",
        "--output-file",
        required=True,
        metavar="FILE",
        help="The replies, or - to print them.",
    )
    add("--server", metavar="URL", help="Ask this server, in place of loading the model.")
    add("--api-key", metavar="KEY", help="For that server.")
    add("--concurrency", metavar="N", help=f"Requests at once. Default: {_USUAL_CONCURRENCY}.")
    add_flags(parser, ServerSettings, ("served_model_name",))
    add_flags(parser, Settings)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from foveal.cli.loop import run_to_end

    concurrency = COUNT.read(option(args, "concurrency", _USUAL_CONCURRENCY), "--concurrency")
    if server := option(args, "server", ""):
        names = ["served_model_name", *(setting.name for setting in fields(Settings))]
        for name in (name for name in names if getattr(args, name) is not None):
            raise ConfigError(f"{flag(name)} is the server's to set; leave it out with --server.")
    requests = {request.id: request for request in read_requests(args.input_file)}
    if os.path.exists(args.output_file) and os.path.samefile(args.input_file, args.output_file):
        raise ConfigError("-i and -o name the same file; give another for the replies.")
    with closing(Journal(args.output_file, "a reply of run-batch", _is_row)) as journal:
        counts = Counter(answered=0)
        counts["done before"] = _resume(journal, requests)
        run_to_end(_answer_all(args, server, list(requests.values()), concurrency, journal, counts))
    said = [f"{n:,} {what}" for what, n in counts.items() if n or what == "answered"]
    print(", ".join(said), end=".\n", file=sys.stderr)
    return int(counts["failed"] > 0)


def _is_row(row: Row) -> bool:
    return isinstance(row.get("id"), str) and row.keys() >= {"custom_id", "response", "error"}


def _resume(journal: Journal, requests: dict[str, BatchRequest]) -> int:
    """Takes the answered requests out of `requests`, and counts them. Errors are tried again."""
    done = set()
    for _, row in journal.resume(lambda _, row: not row["error"]):
        if row["id"] not in requests:
            raise ConfigError(
                f"{journal.path} holds an answer for the custom_id {row['custom_id']!r:.80}, whose "
                "request has since changed or gone; give another file, or remove that line."
            )
        done.add(row["id"])
    for key in done:
        del requests[key]
    return len(done)


async def _answer_all(
    args: argparse.Namespace,
    server: str,
    requests: list[BatchRequest],
    concurrency: int,
    journal: Journal,
    counts: Counter[str],
) -> None:
    from foveal.cli.batch.progress import Progress, show_status

    progress = Progress(len(requests))

    def record(request: BatchRequest, row: Row) -> None:
        journal.add(encode_row(row))
        counts["failed" if row["error"] else "answered"] += 1
        if row["error"]:
            progress.report(f"line {request.number}", None, row["error"]["message"], is_error=True)
        progress.advance()

    for request in (request for request in requests if request.fault):
        code = request.fault and request.fault.code
        record(request, request.as_row(None, code or "invalid_request", str(request.fault)))
    if sound := [request for request in requests if not request.fault]:
        progress.set_status("Connecting" if server else "Loading the model")
        async with _connect(args, server) as client:
            progress.set_status("")
            waiting = iter(sound)

            async def work() -> None:
                for request in waiting:
                    record(request, await _ask(client, request))

            workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(sound)))]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
    show_status("")


@asynccontextmanager
async def _connect(args: argparse.Namespace, server: str) -> AsyncIterator["httpx.AsyncClient"]:
    """Yields a client of the server, or of the same routes over a model in this process."""
    import httpx

    from foveal.cli.client import Target, connect, first_model

    if server:
        async with connect(Target(server, api_key=option(args, "api_key", ""))) as client:
            await first_model(client)
            yield client
        return
    from foveal.api.app import create_app
    from foveal.service.core import Service

    service = Service(read_settings(args, Settings))
    await service.start()
    try:
        options = ServerSettings(served_model_name=args.served_model_name, response_store_bytes=0)
        transport = httpx.ASGITransport(create_app(service, options))
        async with httpx.AsyncClient(transport=transport, base_url="http://foveal/v1") as client:
            yield client
    finally:
        await service.aclose()


async def _ask(client: "httpx.AsyncClient", request: BatchRequest) -> Row:
    import httpx

    path, headers = request.url.removeprefix("/v1/"), {"content-type": "application/json"}
    for seconds in (*_WAITS, None):
        try:
            response = await client.post(path, content=request.body, headers=headers)
        except httpx.TransportError as error:
            if seconds is None:
                raise ConfigError(
                    f"{client.base_url} was lost ({brief(error)}); once it is back, the same "
                    "command goes on from here."
                ) from None
        else:
            if response.status_code not in _BUSY or seconds is None:
                break
        await asyncio.sleep(seconds)
    try:
        body = dict(response.json())
    except (ValueError, TypeError):
        return request.as_row(
            None, "invalid_reply", f"The server sent {response.status_code} with no JSON."
        )
    request_id = response.headers.get("x-request-id")
    reply = {"status_code": response.status_code, "request_id": request_id, "body": body}
    if response.is_success:
        return request.as_row(reply)
    cause = body["error"] if isinstance(body.get("error"), dict) else body
    return request.as_row(
        reply, str(cause.get("code") or "invalid_request"), str(cause.get("message"))
    )
