"""Sends one message under the OpenTelemetry SDK, which its standard variables set up.

Usage: traced_caller.py ENDPOINT TOKEN TEXT. It prints the task and the trace's id, as JSON.
"""

import json
import sys
import uuid

import httpx
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

endpoint, token, text = sys.argv[1:]
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
HTTPXClientInstrumentor().instrument(tracer_provider=provider)

with provider.get_tracer("caller").start_as_current_span("order") as span:
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    reply = httpx.post(
        endpoint, json=call, headers={"Authorization": f"Bearer {token}"}, timeout=180
    )
provider.shutdown()
trace = f"{span.get_span_context().trace_id:032x}"
print(json.dumps({"task": reply.json()["result"]["task"], "trace": trace}))
