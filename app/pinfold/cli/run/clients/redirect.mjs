// Sends an agent's model calls through pinfold, whichever provider its user picks. Loaded by opencode and pi.

export const MARK = "x-pinfold-redirect";
export const FOLD_AT = "x-pinfold-fold-at";
export const route = JSON.parse(process.env.PINFOLD_ROUTE);

const API_PATH = /\/(chat\/completions|responses|messages)$/;
// The gateway passes on no query but the one that Anthropic's SDK adds.
const PLAIN_QUERIES = ["", "?beta=true"];

function throughGateway(url) {
  const path = API_PATH.exec(url.pathname);
  if (!path || !PLAIN_QUERIES.includes(url.search)) return null;
  const own = url.origin + url.pathname.slice(0, path.index);
  const base = route.followsClient ? `${route.base}/${Buffer.from(own).toString("base64url")}` : route.base;
  return `${base}/v1${path[0]}${url.search}`;
}

// The agent's own hook puts MARK on each model call. No other request is touched.
export function redirectModelCalls() {
  const fetchDirectly = globalThis.fetch;
  const fetchThroughGateway = async (input, init) => {
    const headers = new Headers(init?.headers ?? input.headers);
    if (!headers.has(MARK)) return fetchDirectly(input, init);
    headers.delete(MARK);
    const url = new URL(input.url ?? input);
    const ours = url.href.startsWith(`${route.base}/`);
    const target = ours ? url.href : throughGateway(url);
    if (!target) {
      const message = `pinfold cannot proxy the API at ${url.host}, so nothing was sent. Choose another provider.`;
      return Response.json({ error: { message } }, { status: 400 });
    }
    if (!ours && !route.followsClient) {
      // Another provider's credentials are not for the gateway's backend.
      for (const name of ["x-api-key", "api-key"]) headers.delete(name);
      headers.set("authorization", `Bearer ${route.key}`);
    }
    return fetchDirectly(input.url ? new Request(target, input) : target, { ...init, headers });
  };
  globalThis.fetch = Object.assign(fetchThroughGateway, fetchDirectly);
}
