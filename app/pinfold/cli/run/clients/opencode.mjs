// An opencode plugin.

import { FOLD_AT, MARK, redirectModelCalls } from "./redirect.mjs";

// It leaves room for a reply of up to 32,000 tokens. A model with no stated window is never compacted.
const compactionPoint = ({ input, context, output }) => (input || context) - Math.min(output || 32000, 32000);
// It adds the last reply to the prompt's size, so a fold must come a little sooner.
const BEFORE_COMPACTION = 0.9;

export const Pinfold = async () => {
  redirectModelCalls();
  return {
    "chat.headers": async (call, { headers }) => {
      headers[MARK] = "1";
      const point = Math.floor(compactionPoint(call.model?.limit ?? {}) * BEFORE_COMPACTION);
      if (point > 0) headers[FOLD_AT] = String(point);
      if (call.agent === "compaction") headers["x-pinfold-purpose"] = "summary";
    },
  };
};
