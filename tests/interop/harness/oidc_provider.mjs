// npm's oidc-provider, which gives JWTs by client credentials. `oidc.py` starts it.

import { generateKeyPairSync } from "node:crypto";
import { env, stdout } from "node:process";

import Provider from "oidc-provider";

const { url, audience, scope, secret, seconds } = JSON.parse(env.SETTINGS);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(url, {
  jwks: { keys: [privateKey.export({ format: "jwk" })] },
  clients: Object.keys(seconds).map((id) => ({
    client_id: id,
    client_secret: secret,
    grant_types: ["client_credentials"],
    redirect_uris: [],
    response_types: [],
  })),
  features: {
    clientCredentials: { enabled: true },
    devInteractions: { enabled: false },
    resourceIndicators: {
      defaultResource: () => audience,
      getResourceServerInfo: () => ({ scope, accessTokenFormat: "jwt" }),
    },
  },
  ttl: { ClientCredentials: (_context, _token, client) => seconds[client.clientId] },
});
provider.on("client_credentials.issued", (token) => stdout.write(`issued to ${token.clientId}\n`));
provider.listen(new URL(url).port, "127.0.0.1");
