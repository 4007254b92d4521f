"""The options that name a server, for every verb that talks to one."""

import argparse
import os
from typing import Any

from pyharness.errors import UsageError
from pyharness.model import Endpoint


def add_server_options(parser: argparse.ArgumentParser) -> None:
    # The key has no option, because a command line is visible to every user of the machine.
    group = parser.add_argument_group("server", "An API key, if one is needed, goes in PYHARNESS_API_KEY.")
    for option, variable, meaning in (
        ("--base-url", "PYHARNESS_BASE_URL", "such as http://127.0.0.1:8080/v1"),
        ("--model", "PYHARNESS_MODEL", "the model's name on the server"),
    ):
        group.add_argument(
            option, default=os.environ.get(variable) or None, help=f"{meaning} (or {variable})"
        )
    group.add_argument("--ca", metavar="FILE", help="the certificate of your own authority, for https")
    group.add_argument(
        "--client-cert", metavar="FILE", help="a PEM file with a client certificate and its key"
    )


def endpoint_from(args: argparse.Namespace, **options: Any) -> Endpoint:
    if not args.base_url:
        raise UsageError("there is no default server: pass --base-url, or set PYHARNESS_BASE_URL")
    if not args.model:
        raise UsageError("which model? Pass --model, or set PYHARNESS_MODEL")
    key = os.environ.get("PYHARNESS_API_KEY")
    return Endpoint(
        args.base_url, args.model, api_key=key, ca=args.ca, client_cert=args.client_cert, **options
    )
