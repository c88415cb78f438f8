// A tool loop on OpenAI's Node SDK. Arguments: the API to use (`responses` or `chat`), then the task.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const { OpenAI } = createRequire(`${process.env.TEST_CLIENTS}/`)("openai");
const client = new OpenAI({ baseURL: process.env.BASE_URL, apiKey: "unused", maxRetries: 0 });
const [api, task] = process.argv.slice(2);
const model = "scripted";
const tool = { name: "read_log", description: "Reads part of the build log.", parameters: { type: "object" } };
const read = ({ part }) => readFileSync(`part-${part}.log`, "utf8");

async function responses() {
  let request = { model, input: task, tools: [{ type: "function", ...tool }] };
  for (let step = 0; ; step++) {
    const response = await (step % 2 ? client.responses.stream(request).finalResponse() : client.responses.create(request));
    const calls = response.output.filter((item) => item.type === "function_call");
    if (!calls.length) return (await client.responses.retrieve(response.id)).output_text;
    const input = calls.map((call) => ({
      type: "function_call_output",
      call_id: call.call_id,
      output: read(JSON.parse(call.arguments)),
    }));
    request = { ...request, input, previous_response_id: response.id };
  }
}

function chat() {
  const tools = [{ type: "function", function: { ...tool, function: read, parse: JSON.parse } }];
  const messages = [{ role: "user", content: task }];
  return client.chat.completions.runTools({ model, messages, tools, stream: true }, { maxChatCompletions: 50 }).finalContent();
}

console.log(await { responses, chat }[api]());
