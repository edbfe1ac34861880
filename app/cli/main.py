"""The `hopmix` command. Each subcommand imports what it needs, so that the rest start at once."""

import importlib
import os
import shlex
import sys
from collections.abc import Sequence

from hopmix.app.cli.parser import make_parser
from hopmix.models.errors import InputError

KEPT_BYTES = 8 << 20
"""Once glibc has freed a block this large, it reuses smaller ones. Otherwise it gives each back to
the system and faults its pages in again, which takes a third of a prediction's time."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = make_parser(words[0] if words else "").parse_args(words)
    bytes(KEPT_BYTES)
    if not args.run.startswith("train."):
        # On a GPU, fp32 would otherwise be TF32, which is good to three digits only.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    args.typed = shlex.join(["hopmix", *words])
    module, function = args.run.split(".")
    try:
        getattr(importlib.import_module(f"hopmix.app.cli.{module}"), function)(args)
    except (InputError, OSError) as error:
        print(f"hopmix: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
