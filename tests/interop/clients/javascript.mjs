// The official JavaScript client with its default time-outs. `official.py` gives the orders.

import { randomUUID } from "node:crypto";
import { env, stderr, stdin, stdout } from "node:process";
import { createInterface } from "node:readline";

import { ListTasksRequest, SendMessageRequest, StreamResponse, Task } from "@a2a-js/sdk";
import { ClientFactory } from "@a2a-js/sdk/client";
import { GrpcTransportFactory } from "@a2a-js/sdk/client/grpc";

const options = { serviceParameters: { Authorization: `Bearer ${env.TOKEN}` } };

async function* perform({ do: action, id, text, contextId }) {
  const only = env.BINDING === "GRPC" ? { transports: [new GrpcTransportFactory()] } : undefined;
  const client = await new ClientFactory(only).createFromUrl(env.BASE_URL);
  if (action === "list") {
    const { tasks } = await client.listTasks(ListTasksRequest.fromJSON({ contextId }), options);
    for (const task of tasks) {
      yield { task: Task.toJSON(task) };
    }
    return;
  }
  if (action === "get") {
    yield { task: Task.toJSON(await client.getTask({ id }, options)) };
    return;
  }
  if (action === "cancel") {
    yield { task: Task.toJSON(await client.cancelTask({ id }, options)) };
    return;
  }
  const request = SendMessageRequest.fromJSON({
    message: { messageId: randomUUID(), contextId, role: "ROLE_USER", parts: [{ text }] },
    configuration: { returnImmediately: action === "start" },
  });
  if (action === "stream") {
    for await (const event of client.sendMessageStream(request, options)) {
      yield StreamResponse.toJSON(event);
    }
  } else {
    yield { task: Task.toJSON(await client.sendMessage(request, options)) };
  }
}

function print(value) {
  stdout.write(`${JSON.stringify(value)}\n`);
}

for await (const line of createInterface({ input: stdin })) {
  try {
    for await (const event of perform(JSON.parse(line))) {
      print(event);
    }
  } catch (error) {
    stderr.write(`${error.stack}\n`);
    print({ raised: error.name });
  }
  print(null);
}
