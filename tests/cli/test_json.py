import json


def test_a_reply_can_be_held_to_json(kapitsa_command, tiny):
    schema = json.dumps({"enum": ["north", "south"]})
    answer = kapitsa_command("run", tiny, "Where?", "--json-schema", schema).out
    assert json.loads(answer) in ("north", "south")
    assert kapitsa_command("run", tiny, "Where?", "--json", "--max-tokens", 3).out.startswith("{")
    kapitsa_command("run", tiny, "a", "--json-schema", '{"type": 1}').assert_fails_with("schema")
