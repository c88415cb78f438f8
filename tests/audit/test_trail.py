from pinfold.audit.trail import follow
from pinfold.lab.scripted import calling
from pinfold.store import evidence
from tests.support.rig import SYSTEM, result_of, user


def trail(rig, agent, text):
    database = rig.gateway.database
    key = database.key("conversation", "default", agent.id)
    return follow(result_of(database.read(lambda connection: evidence.of_conversation(connection, key))), text)


def moves(found):
    return [(move.kind, move.turn, move.event and move.event.type) for move in found.moves]


def test_a_trail_agrees_with_what_the_backend_received(rig):
    agent = rig.agent()
    exchanges = agent.work(20)
    folds = {event["id"]: event["turn"] for event in agent.events("edit.folded")}
    lost = 0
    for line in agent.messages[5]["content"].split("\n")[::3]:
        found = trail(rig, agent, line.upper().replace(" ", "\n "))
        assert found.present == {exchange.turn for exchange in exchanges if line in exchange.seen}
        assert found.absent.keys() == {exchange.turn for exchange in exchanges[2:] if line not in exchange.seen}
        assert (found.moves[0].kind, found.moves[0].turn, found.moves[0].number) == ("entered", exchanges[2].turn, 4)
        for move in (move for move in found.moves if move.kind == "left"):
            assert folds[move.event.id] == move.turn and move.turn in found.absent
            lost += 1
    assert lost


def test_text_that_is_cut_on_arrival_comes_back_when_the_model_reads_it(rig):
    agent = rig.agent()
    agent.step("\n".join(f"row {n} is {'odd' if n % 2 else 'even'}" for n in range(3000)))
    cut = agent.step().turn
    read = agent.step("ok", calling("readChunk", ref="m2:1235-1236"), calling("shell")).turn
    found = trail(rig, agent, "row 1234 is even")
    assert moves(found) == [("withheld", cut, "edit.offloaded"), ("returned", read, "request.spliced")]


def test_a_size_note_is_not_blamed_for_the_text_that_it_follows(rig):
    agent = rig.agent(profile="editor")
    agent.step("\n".join(f"row {n} is {'odd' if n % 2 else 'even'}" for n in range(3000)))
    cut = agent.step().turn
    assert moves(trail(rig, agent, "row 1234 is even")) == [("withheld", cut, "edit.offloaded")]


def test_the_client_is_named_when_it_drops_the_text(rig):
    agent = rig.agent()
    agent.step("the lamp is amber")
    entered = agent.step().turn
    agent.messages = [SYSTEM, user("A summary."), *agent.messages[-2:]]
    left = agent.step().turn
    assert moves(trail(rig, agent, "lamp is amber")) == [("entered", entered, None), ("left", left, "request.trimmed")]


def test_a_pins_text_leaves_with_its_release(rig):
    agent = rig.agent()
    pin = agent.pin("The refund goes out on Friday.")
    entered = agent.step().turn
    rig.api("DELETE", f"/pins/{pin}")
    left = agent.step().turn
    assert moves(trail(rig, agent, "refund")) == [
        ("entered", entered, "request.pinned"),
        ("left", left, "request.pinned"),
    ]


def test_a_branch_that_never_had_the_text_lacks_it_without_losing_it(rig):
    agent = rig.agent()
    agent.step("the lamp is amber")
    entered = agent.send().turn
    agent.messages[-1] = {**agent.messages[-1], "content": "the lamp is green"}
    other = agent.send().turn
    found = trail(rig, agent, "amber")
    assert moves(found) == [("entered", entered, None)] and found.absent[other].kind == "rewound"
