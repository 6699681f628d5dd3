"""An A2A agent that quotes prices."""

import base64
import re
from typing import Any

CENTS = {"bolt": 12, "nut": 5}


def handler(event: dict[str, Any], _context: object) -> dict[str, Any]:
    item = next((item for item in CENTS if item in event["text"].lower()), None)
    if item is None:
        return {"question": "Bolts or nuts?"}
    said = [line["content"] for line in event["history"] if line["role"] == "user"]
    numbers = re.findall(r"\d+", " ".join([*said, event["text"]]))
    count = int(numbers[-1]) if numbers else 1
    if count > 1000:
        return {"failure": "We sell at most 1000 at a time."}
    cents = count * CENTS[item]
    csv = base64.b64encode(f"item,count,cents\n{item},{count},{cents}\n".encode()).decode()
    return {
        "text": f"{count} x {item}: ${cents / 100:.2f}",
        "parts": [
            {"data": {"item": item, "count": count, "cents": cents}},
            {"raw": csv, "filename": "quote.csv", "mediaType": "text/csv"},
        ],
    }
