"""Serve a model through the OpenAI API."""

import argparse
import json
import logging
import os
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import mlxmoe
from mlxmoe.cli import flags
from mlxmoe.errors import OptionError
from mlxmoe.options import GenerationOptions, whole_number
from mlxmoe.progress import TerminalReport
from mlxmoe.server.access import Access

EXTRA = ("starlette", "uvicorn", "pydantic", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_load_flags(parser)
    flags.add_flags(parser, GenerationOptions, "prompt_format")
    parser.add_argument(
        "--conversations", type=int, default=8, metavar="N", help="how many keep their prefixes (default: %(default)s)"
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="what clients must send (default: MLXMOE_API_KEY, or none)")
    parser.add_argument(
        "--allow-unauthenticated", action="store_true", help="listen beyond this machine without an API key"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name for this server; may be repeated",
    )
    parser.add_argument(
        "--allow-origin", action="append", default=[], metavar="URL", help="a web page that may call; may be repeated"
    )
    parser.add_argument(
        "--max-requests", type=int, default=64, metavar="N", help="running and waiting together (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    key = os.environ.get("MLXMOE_API_KEY") if arguments.api_key is None else arguments.api_key
    access = Access(arguments.host, key, arguments.allow_unauthenticated, arguments.allow_host, arguments.allow_origin)
    port = whole_number("--port", arguments.port, 0, 65535)
    max_requests = whole_number("--max-requests", arguments.max_requests, 1, 1024)
    prompt_format = GenerationOptions(prompt_format=arguments.prompt_format).prompt_format
    if missing := [name for name in EXTRA if find_spec(name) is None]:
        raise OptionError(f"The server needs {', '.join(missing)}. Run `make serve`, or install 'mlxmoe[serve]'.")
    from mlxmoe.server.listening import Server, listen, url_of
    from mlxmoe.server.served import Served
    from mlxmoe.server.service import Service

    source, options = flags.model_and_options(arguments)
    name = _public_name(source)
    # The port is taken first, so that a busy one is reported before a download.
    with (
        listen(access.host, port) as listener,
        TerminalReport() as report,
        mlxmoe.load(source, on_progress=report, **options) as model,
        closing(Service(Served(model, name, prompt_format), max_requests)) as service,
    ):
        if not (prompt_format or model.tokenizer.has_chat_template):
            report(mlxmoe.Progress("note", "This model has no chat template, so chat needs --prompt-format."))
        _log_to_standard_error()
        Server(service, access, lambda: _announce(name, url_of(listener), arguments.json)).run([listener])
    return 0


def _public_name(source: str) -> str:
    """Clients are not told where a model's files are."""
    path = os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111 (Path's can raise, or follow links)
    return Path(path).name if os.path.exists(path) else source  # noqa: PTH110


def _log_to_standard_error() -> None:
    log = logging.getLogger("mlxmoe.server")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


def _announce(name: str, url: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"model": name, "url": url}), flush=True)
    else:
        print(f"Serving {name} at {url}", file=sys.stderr)
