// An opencode plugin.

import { FOLD_AT, MARK, redirectModelCalls } from "./redirect.mjs";

// It leaves room for a reply of up to 32,000 tokens. A model with no stated window is never compacted.
const compactionPoint = ({ input, context, output }) => (input || context) - Math.min(output || 32000, 32000);

export const Pinfold = async () => {
  redirectModelCalls();
  return {
    "chat.headers": async (call, { headers }) => {
      headers[MARK] = "1";
      const point = compactionPoint(call.model?.limit ?? {});
      if (point > 0) headers[FOLD_AT] = String(point);
      if (call.agent === "compaction") headers["x-pinfold-purpose"] = "summary";
    },
  };
};
