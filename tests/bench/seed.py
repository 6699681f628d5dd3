"""Many tasks for one peer, by cloning the stored items of a real one."""

import json
import uuid
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .script import Script
from .stack import Stack

WHOLE = 200
"""Clones past the pages that get read have only their head, which is all that a list scans."""


class Cloner:
    def __init__(self, stack: Stack) -> None:
        self.dynamodb, self.table = stack.aws("dynamodb"), stack.gateway.stack
        self.task_id: str = stack.peer.run(Script())["id"]
        stack.settle()
        self.items = self.dynamodb.query(
            TableName=self.table,
            KeyConditionExpression="pk = :task",
            ExpressionAttributeValues={":task": {"S": f"task/default/{self.task_id}"}},
        )["Items"]
        self.count = 1

    def clones(self, total: int) -> Iterator[Any]:
        head = next(item for item in self.items if "listOrder" in item)
        status_at = int(head["listOrder"]["S"].partition("/")[0])
        for age in range(self.count, total):
            text = json.dumps(self.items if age < WHOLE else [head])
            text = text.replace(self.task_id, str(uuid.uuid4()))
            yield from json.loads(text.replace(str(status_at), str(status_at - age)))

    def fill_to(self, total: int) -> None:
        put_all(self.dynamodb, self.table, self.clones(total))
        self.count = total


def put_all(dynamodb: Any, table: str, items: Iterator[Any]) -> None:
    while batch := [{"PutRequest": {"Item": item}} for item in islice(items, 25)]:
        if dynamodb.batch_write_item(RequestItems={table: batch}).get("UnprocessedItems"):
            raise RuntimeError("the table left items unwritten")


def copy_first(stack: Stack, prefix: str, numbers: range) -> None:
    """Copies the first item whose partition starts with `prefix`, under new sort keys."""
    dynamodb, table = stack.aws("dynamodb"), stack.gateway.stack
    pages = dynamodb.get_paginator("scan").paginate(TableName=table)
    item = next(it for page in pages for it in page["Items"] if it["pk"]["S"].startswith(prefix))
    put_all(dynamodb, table, (item | {"sk": {"S": f"{item['sk']['S']}{n}"}} for n in numbers))
