"""Fit: any history fits the served model's window, with room for the reply."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from starlette.responses import JSONResponse, Response

from pinfold.compiler import plan
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.policies.default import DefaultPolicy, LearnedPolicy
from tests.support.backends import answering, without
from tests.support.rig import SYSTEM, WINDOW, build_log, say, together, user


async def crash(*_):
    raise ZeroDivisionError


def test_ten_windows_of_history_stay_bounded_with_few_cache_misses(rig):
    agent = rig.agent()
    exchanges = agent.work(120)
    misses = {later.turn for earlier, later in pairwise(exchanges) if not later.seen.startswith(earlier.seen)}
    assert misses <= {event["turn"] for event in agent.events("edit.*")}
    assert len(misses) < 40
    assert not rig.backend.refused
    last = exchanges[-1].response
    assert last.json()["usage"]["prompt_tokens"] == int(last.headers["x-pinfold-tokens-sent"]) < WINDOW
    assert int(last.headers["x-pinfold-tokens-received"]) > 9 * WINDOW


@pytest.mark.parametrize(("calls", "lines"), [(1, 170), (4, 50), (1, 20_000)])
def test_huge_new_results_are_served_and_stored(rig, calls, lines):
    agent = rig.agent()
    agent.work(8)
    agent.step(build_log(0, lines), together(*(calling("shell", command=f"cat {n}") for n in range(calls))))
    assert agent.messages[1]["content"] in agent.step().seen
    assert agent.get(f"/messages/m{len(agent.messages) - 4}")["text"] == build_log(0, lines)


def test_a_huge_pasted_request_keeps_its_head_and_its_end(rig):
    seen = rig.chat([user(f"Read this log.\n{build_log(0, 3000)}\nWhich unit was slowest?")]).seen
    assert len(seen) > 2000
    assert "Read this log." in seen
    assert "Which unit was slowest?" in seen


def test_a_call_larger_than_the_window_is_folded_and_never_cut(rig):
    agent = rig.agent()
    agent.step("written", calling("shell", command=build_log(0, 600)))
    for message in agent.step().calls[-1].messages:
        assert all("pinfold" not in json.loads(call.arguments)["command"] for call in message.calls)


def test_an_output_limit_that_cannot_fit_is_clamped_and_never_folded_for(rig):
    agent = rig.agent()
    agent.work(5)
    exchange = agent.step(max_tokens=WINDOW)
    sent = exchange.calls[0].body
    assert sent["messages"] == agent.messages[:-2]
    assert 1000 < sent["max_tokens"] <= WINDOW - exchange.calls[0].tokens
    assert agent.events("request.clamped")[0]["data"] == {"asked": WINDOW, "sent": sent["max_tokens"]}
    assert not rig.backend.refused + agent.events("edit.*")


def test_large_tools_count_against_the_window(rig):
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "description": build_log(n, 3)}} for n in range(30)]
    exchanges = rig.agent(tools=tools).work(10)
    assert all(exchange.calls[-1].body["tools"][:30] == tools for exchange in exchanges)
    assert not rig.backend.refused


def test_a_system_prompt_of_most_of_the_window_is_served(rig):
    exchange = rig.chat([{"role": "system", "content": build_log(0, 165)}, user("Hello")], max_tokens=None)
    assert exchange.calls[0].tokens > WINDOW * 0.8
    assert exchange.calls[0].raw == exchange.request


def test_a_budget_lowers_the_ceiling(rig):
    assert max(exchange.calls[-1].tokens for exchange in rig.agent(budget=1500).work(14)) <= 1500
    assert rig.agent(budget="many").send().response.status_code == 400


def test_roles_alternate_after_folds_if_they_did_before(rig):
    history = [SYSTEM, user("Keep count of these.")]
    for number in range(30):
        exchange = rig.chat(history, f"Counted {number}.")
        roles = [message.role for message in exchange.calls[-1].messages]
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]
        history += [exchange.message, user(f"Never lose batch {number}.\n{build_log(number)}")]
    assert len(roles) < 30


def test_input_that_is_orphaned_already_is_the_backends_to_judge(rig):
    history = [
        user("Hello"),
        {"role": "tool", "tool_call_id": "gone", "content": build_log(0, 900)},
        say("So?"),
        user("Well?"),
    ]
    assert rig.chat(history).response.status_code in (200, 400)
    assert rig.backend.received + rig.backend.refused


def test_streams_that_report_no_usage_still_fold_in_time(serve):
    backend = without(ScriptedBackend(WINDOW), "/tokenize")
    chunk = {"id": "c", "choices": [{"index": 0, "delta": {"content": "Fine."}, "finish_reason": "stop"}]}
    backend.script = lambda _: Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")
    agent = serve(backend=backend).agent(tools=None)
    for number in range(24):
        agent.messages += [agent.send(stream=True).message, user(f"Observation:\n{build_log(number)}")]
    assert agent.events("edit.folded")
    assert all(turn["tokens_sent"] > 0 for turn in agent.get("/turns")["data"])


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_compacted_harder_and_retried(serve, stream):
    backend = without(ScriptedBackend(WINDOW), "/tokenize")
    agent = serve(backend=backend).agent()
    agent.step("\n".join(str(10**39 + number) for number in range(130)))  # three times our estimate, for this model
    exchange = agent.step(stream=stream)
    assert 1 <= len(backend.refused) == len(agent.events("round.refused")) <= 3
    assert agent.rig.sent(exchange.turn, round=0) == backend.refused[0].raw
    assert agent.rig.sent(exchange.turn) == exchange.calls[-1].raw


def test_a_window_that_was_set_too_large_is_learnt_from_the_first_refusal(serve):
    rig = serve(window=100_000)
    rig.agent().work(24)
    assert len(rig.backend.refused) == 1


def test_a_backend_that_refuses_everything_ends_in_the_error_that_clients_know(rig):
    rig.backend.script = lambda _: JSONResponse({"error": {"message": "maximum context length is 4096 tokens"}}, 400)
    agent = rig.agent()
    agent.messages += [say("Yes?"), user(build_log(0, 100))]
    exchange = agent.send()
    assert (exchange.response.status_code, exchange.error["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 4096 tokens" in exchange.error["message"]


def test_a_policy_that_crashes_is_replaced_by_the_default_plan(rig, monkeypatch):
    monkeypatch.setattr(LearnedPolicy, "propose", crash)
    agent = rig.agent(profile="learned")
    agent.work(14)
    assert agent.events("policy.failed")
    assert {event["actor"] for event in agent.events("edit.folded")} == {"default"}


@pytest.mark.parametrize("profile", ["default", "agentic"])
def test_a_fold_that_crashes_is_replaced_by_the_last_resort(rig, monkeypatch, profile):
    monkeypatch.setattr(plan, "compact", lambda *_, **__: 1 / 0)
    agent = rig.agent(profile=profile)
    agent.tell("Never touch the exports folder.")
    assert all("Never touch the exports folder." in exchange.seen for exchange in agent.work(16))
    failed_in = [event["turn"] for event in agent.events("policy.failed")]
    assert failed_in and (profile != "default" or len(set(failed_in)) == len(failed_in))
    assert {event["actor"] for event in agent.events("edit.folded")} == {"gateway"}


@pytest.mark.parametrize(
    "answers",
    [
        {
            "/v1/models": {
                "data": [
                    {"id": "base", "max_model_len": 3000},
                    {"id": "scripted", "max_model_len": None, "parent": "base"},
                ]
            }
        },
        {"/v1/models": {"data": [{"id": "any.gguf", "meta": {"n_ctx": 3000, "n_ctx_train": 9000}}]}},
        {
            "/v1/models": {"data": [{"id": "any.gguf", "meta": {"n_ctx_train": 9000}}]},
            "/props": {"default_generation_settings": {"n_ctx": 3000}},
        },
    ],
    ids=["vLLM adapter", "llama.cpp", "older llama.cpp"],
)
def test_the_window_is_learnt_from_the_backend(serve, answers):
    rig = serve(backend=answering(ScriptedBackend(3000), answers))
    assert rig.api("GET", f"/turns/{rig.chat([user('Hello')]).turn}")["window"] == 3000


def test_ollama_is_loaded_asked_for_its_window_and_never_given_more(serve):
    running = []
    answers = {
        "/v1/models": {"data": [{"id": "scripted:latest"}, {"id": "other:latest"}]},
        "/api/ps": {"models": running},
        "/api/generate": lambda: running.append({"name": "scripted:latest", "context_length": 3000}),
    }
    rig = serve(backend=answering(ScriptedBackend(10**6), answers))
    assert max(exchange.calls[-1].tokens for exchange in rig.agent().work(30)) + 256 <= 3000


def test_a_backend_that_reports_far_fewer_tokens_than_it_got_is_flagged(rig):
    agent = rig.agent()
    agent.work(7)
    agent.send(JSONResponse({"choices": [{"message": say("Fine.")}], "usage": {"prompt_tokens": 500}}))
    assert len(agent.events("reply.undercounted")) == 1


def test_an_unknown_window_is_an_error_that_says_how_to_set_it(serve):
    backend = answering(ScriptedBackend(), {"/v1/models": {"data": [{"id": "scripted"}]}})
    assert "--window" in serve(backend=backend).chat([user("Hello")]).error["message"]
    assert serve(backend=backend, window=2048).chat([user("Hello")]).message
    assert serve(backend=backend, profile="off").chat([user("Hello")]).message


@pytest.mark.parametrize("lead", ["1 validation error: {'input': '", ""])
def test_one_conversations_error_cannot_shrink_the_window_of_another(serve, lead):
    rig = serve()
    rig.agent().send(JSONResponse({"error": {"message": f"{lead}maximum context length is 100 tokens"}}, 400))
    assert rig.api("GET", f"/turns/{rig.agent().step().turn}")["window"] == WINDOW


def test_small_requests_are_served_while_a_huge_one_is_being_shrunk(rig, monkeypatch):
    planning, may_go_on, usual_plan = threading.Event(), threading.Event(), DefaultPolicy.plan_without_fold

    def slow_plan(policy, context, *more):
        if context.size > WINDOW:
            planning.set()
            assert may_go_on.wait(30)
        return usual_plan(policy, context, *more)

    monkeypatch.setattr(DefaultPolicy, "plan_without_fold", slow_plan)
    agent = rig.agent()
    agent.tell(build_log(0, 35_000))
    with ThreadPoolExecutor() as threads:
        huge = threads.submit(agent.send)
        assert planning.wait(30)
        assert all(rig.chat([user(f"Hello {number}")]).message for number in range(10))
        may_go_on.set()
        assert huge.result().message
    assert not agent.events("policy.failed")


def test_a_task_that_reads_more_than_the_window_takes_no_extra_turns(rig):
    """The model reads the first file of which its prompt shows no read, as one that had lost track would."""
    files = {f"src/module_{number}.c": build_log(number, 40) for number in range(12)}

    def model(_):
        unread = [path for path in files if path not in rig.backend.received[-1].text]
        return calling("shell", command=f"cat {unread[0]}") if unread else "All read."

    agent = rig.agent()
    for path, text in files.items():
        assert path in agent.step(text, model).message["tool_calls"][0]["function"]["arguments"]
    assert agent.send(model).message["content"] == "All read."
    assert len(agent.events("edit.folded")) > 1


def test_a_request_has_one_size_however_its_client_spaces_and_escapes_it(rig):
    tools = [{"type": "function", "function": {"name": "shell", "description": "Выполняет команду в оболочке."}}]
    body = {"model": "scripted", "messages": rig.agent().messages, "tools": tools}
    forms = json.dumps(body, indent=4), json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    wide, tight = (rig.http.post("/api/v1/compile", content=form).json()["tokens"] for form in forms)
    assert wide == tight
