// An opencode plugin.

import { MARK, redirectModelCalls } from "./redirect.mjs";

export const Pinfold = async () => {
  redirectModelCalls();
  return {
    "chat.headers": async (call, { headers }) => {
      headers[MARK] = "1";
      if (call.agent === "compaction") headers["x-pinfold-purpose"] = "summary";
    },
  };
};
