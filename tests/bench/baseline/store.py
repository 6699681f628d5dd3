"""One DynamoDB item per task, in its owner's partition.

The calls block: a Lambda instance serves one request at a time, so threads would only add cost.
"""

import time
from typing import Any

import boto3
from a2a.server.context import ServerCallContext
from a2a.server.tasks import TaskStore
from a2a.types import ListTasksRequest, ListTasksResponse, Task

RETENTION_SECONDS = 24 * 3600


def partition(context: ServerCallContext) -> dict[str, str]:
    return {"S": f"baseline/{context.user.user_name}"}


def key(task_id: str, context: ServerCallContext) -> dict[str, Any]:
    return {"pk": partition(context), "sk": {"S": task_id}}


class DynamoTaskStore(TaskStore):
    def __init__(self, table: str) -> None:
        self.table = table
        self.dynamodb = boto3.client("dynamodb")

    async def save(self, task: Task, context: ServerCallContext) -> None:
        item = key(task.id, context) | {
            "task": {"B": task.SerializeToString()},
            "ttl": {"N": str(int(time.time()) + RETENTION_SECONDS)},
        }
        self.dynamodb.put_item(TableName=self.table, Item=item)

    async def get(self, task_id: str, context: ServerCallContext) -> Task | None:
        found = self.dynamodb.get_item(
            TableName=self.table, Key=key(task_id, context), ConsistentRead=True
        )
        return Task.FromString(found["Item"]["task"]["B"]) if "Item" in found else None

    async def list(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        after = {"ExclusiveStartKey": key(params.page_token, context)} if params.page_token else {}
        page = self.dynamodb.query(
            TableName=self.table,
            KeyConditionExpression="pk = :owner",
            ExpressionAttributeValues={":owner": partition(context)},
            Limit=params.page_size or 50,
            **after,
        )
        return ListTasksResponse(
            tasks=[Task.FromString(item["task"]["B"]) for item in page["Items"]],
            next_page_token=page.get("LastEvaluatedKey", {}).get("sk", {}).get("S", ""),
        )

    async def delete(self, task_id: str, context: ServerCallContext) -> None:
        self.dynamodb.delete_item(TableName=self.table, Key=key(task_id, context))
