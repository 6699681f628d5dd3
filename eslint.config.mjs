// Settings for the JavaScript in the console page and in tests/. Run tests/lint-js.sh.
import { createRequire } from "node:module";

const require = createRequire(new URL(".tools/lint/", import.meta.url));
const js = require("@eslint/js");
const globals = require("globals");

const page = "infra/cli/src/console/page/*.js";
const parsesMarkup = [
  "innerHTML",
  "outerHTML",
  "insertAdjacentHTML",
  "setHTMLUnsafe",
  "createContextualFragment",
  "parseFromString",
  "srcdoc",
  "write",
];

export default [
  { ignores: [".tools/", ".aws-sam/", "target/"] },
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "no-var": "error", "prefer-const": "error" } },
  { ignores: [page], languageOptions: { globals: globals.nodeBuiltin } },
  {
    files: [page],
    languageOptions: { globals: globals.browser },
    rules: {
      "no-restricted-properties": [
        "error",
        ...parsesMarkup.map((property) => ({ property, message: "Peers write what this page shows." })),
      ],
    },
  },
];
