"""Runs Python programs one after another in one process, so that a framework is imported once.

It reads {"source", "env"}, one a line, and answers each with {"printed", "error"}.
"""

import io
import json
import os
import sys
import traceback
from functools import partial


def main() -> None:
    # Only the program's own `print` counts: CrewAI writes warnings to stdout.
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        order = json.loads(line)
        os.environ.update(order["env"])
        printed, error = io.StringIO(), None
        names = {"__name__": "__main__", "print": partial(print, file=printed)}
        try:
            exec(compile(order["source"], "<snippet>", "exec"), names)  # noqa: S102
        except Exception:  # noqa: BLE001
            error = traceback.format_exc()
        print(json.dumps({"printed": printed.getvalue(), "error": error}), file=replies, flush=True)


if __name__ == "__main__":
    main()
