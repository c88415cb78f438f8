// A pi extension.

import { MARK, redirectModelCalls, route } from "./redirect.mjs";

export default function (pi) {
  redirectModelCalls();
  if (!route.followsClient) {
    const cost = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
    const limits = { contextWindow: route.window, maxTokens: 16384 };
    const models = route.models.map((id) => ({ id, name: id, reasoning: false, input: ["text", "image"], cost, ...limits }));
    pi.registerProvider("pinfold", { baseUrl: `${route.base}/v1`, apiKey: route.key, api: "openai-completions", models });
  }
  pi.on("before_provider_headers", ({ headers }, { sessionManager }) => {
    headers[MARK] = "1";
    headers["x-pinfold-conversation"] = sessionManager.getSessionId();
  });
  // pinfold does the folding, but the user's own /compact still runs.
  pi.on("session_before_compact", ({ reason }) => ({ cancel: reason === "threshold" }));
}
