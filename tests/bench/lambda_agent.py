"""The `lambda` backend's agent. Its process has no scripts, so it reads the prompt's size."""

import json
from typing import Any


def handler(event: dict[str, Any], _context: object) -> dict[str, str]:
    return {"text": "w" * json.loads(event["text"].partition("\n")[0])["bytes"]}
