// Runs the official JavaScript verifier on each card URL in its input.

import { stdin, stdout } from "node:process";
import { createInterface } from "node:readline";

import { verifyAgentCardSignature } from "@a2a-js/sdk";
import { DefaultAgentCardResolver } from "@a2a-js/sdk/client";

console.debug = () => {};

const verify = verifyAgentCardSignature(async (kid, jku) => {
  const { keys } = await (await fetch(jku)).json();
  return keys.find((key) => key.kid === kid);
});

for await (const url of createInterface({ input: stdin })) {
  const card = await new DefaultAgentCardResolver().resolve(url);
  stdout.write(await verify(card).then(() => "accepted\n", () => "refused\n"));
}
