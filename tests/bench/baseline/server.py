"""The SDK's server with its own database task store, for uvicorn. It checks no token."""

import asyncio
import os

from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import DatabaseTaskStore
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette

from .card import card
from .executor import ModelExecutor

url = os.environ["DATABASE"].replace("postgres://", "postgresql+asyncpg://")
# With the default of 5, it would connect anew for most calls.
store = DatabaseTaskStore(create_async_engine(url, pool_size=16, max_overflow=0))
requests = DefaultRequestHandler(ModelExecutor(os.environ["MODEL_URL"]), store, card)
app = Starlette(routes=create_jsonrpc_routes(requests, "/a2a/v1"))

if __name__ == "__main__":
    # Workers that start together would each try to make the table.
    asyncio.run(store.initialize())
