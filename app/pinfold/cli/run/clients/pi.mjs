// A pi extension.

import { FOLD_AT, MARK, redirectModelCalls, route } from "./redirect.mjs";

const RESERVED = 16384; // it compacts this far below the window

export default function (pi) {
  redirectModelCalls();
  if (!route.followsClient) {
    const cost = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
    const limits = { contextWindow: route.window, maxTokens: 16384 };
    const models = route.models.map((id) => ({ id, name: id, reasoning: false, input: ["text", "image"], cost, ...limits }));
    pi.registerProvider("pinfold", { baseUrl: `${route.base}/v1`, apiKey: route.key, api: "openai-completions", models });
  }
  pi.on("before_provider_headers", ({ headers }, { sessionManager, model }) => {
    headers[MARK] = "1";
    headers["x-pinfold-conversation"] = sessionManager.getSessionId();
    if (model?.contextWindow > RESERVED) headers[FOLD_AT] = String(model.contextWindow - RESERVED);
  });
  // pinfold does the folding, but the user's own /compact still runs.
  pi.on("session_before_compact", ({ reason }) => ({ cancel: reason === "threshold" }));
}
