"""A regular expression that Postgres cannot match in linear time is never executed."""

import json

import pytest

from support.runs import make_tool_step

REJECTED_PATTERNS = [
    (r".*(\w+) \1.*", "back-reference"),
    (r"(a)\\\1", "back-reference"),
    (r"(a)\c\\1", "back-reference"),
    ("(?x)(a) # [\n\\1 # ]", "back-reference"),
    (r"(a)(?#[)\1(?#])", "back-reference"),
    (r"(?b)\(a\)\1", "not supported"),
    (r"((?=.*x).)*", "lookaround"),
    (r".*(?!a{2,})", "lookaround"),
    (r".*(?<=a.*)", "lookaround"),
    (r"^(?=(a(?=b))*)", "lookaround"),
    (r"(a{200}){200}", "too large"),
    (r"((a?){30}){30}", "too large"),
    (r"(\m|\M|^|$){50}", "too large"),
]
ACCEPTED_PATTERNS = [
    (r"a\\1", "a\\1"),
    (r"(a+)+b", "aab"),
    (r"^(?!.*\.\.)(?=.*(a|b)).*", "a.b"),
    (r"((?!ab).)*(?<!\.exe)", "ba.txt"),
    (r"[(?=*]+[[:alpha:]\]]{2}", "(?=*a]"),
    (r"(?i)[a-z0-9._+-]{1,64}@([a-z0-9-]{1,63}\.){1,8}[a-z]{2,63}", "Ann@acme.com"),
]


@pytest.fixture(params=["matches", "like_regex"])
def make_policy(request):
    def make_pattern_policy(pattern):
        condition = {"argument": "to", "matches": pattern}
        if request.param == "like_regex":
            condition = {"path": f"$.to like_regex {json.dumps(pattern)}"}
        return {"mode": "block", "argument_conditions": [{"action": "pay", **condition}]}

    return make_pattern_policy


@pytest.mark.parametrize(("pattern", "message"), REJECTED_PATTERNS)
def test_a_super_linear_pattern_is_rejected(api, guarded, make_policy, pattern, message):
    policy = make_policy(pattern)
    for method, route in (("PUT", "policy"), ("POST", "backtest")):
        response = api.admin.request(method, f"{guarded.path}/{route}", json=policy)
        assert (response.status_code, message in response.json()["detail"]) == (422, True)
    for result in (
        guarded.check_action("pay", {"to": "a a"}, guardrail_policy=policy),
        guarded.evaluate_run(make_tool_step("pay", to="a a"), guardrail_policy=policy),
    ):
        assert (result["verdict"], message in result["violations"][0]["summary"]) == ("block", True)


@pytest.mark.parametrize(("pattern", "value"), ACCEPTED_PATTERNS)
def test_a_linear_pattern_is_accepted(guarded, make_policy, pattern, value):
    guarded.put_policy(**make_policy(pattern))
    assert guarded.check_action("pay", {"to": value})["verdict"] == "pass"


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        (r'$.to LIKE_REGEX /* */ "(a)\u005c1"', 422),
        (r'$.to like_regex "(?=.*a)"', 422),
        (r'$.to like_regex "^(?=.*a)" flag "m"', 422),
        (r'$.to like_regex "(a)\\1" flag "q"', 200),
        (r'$.to == "(a)\\1"', 200),
    ],
)
def test_path_syntax_decides_what_is_a_pattern(api, guarded, path, expected_status):
    policy = {"argument_conditions": [{"action": "pay", "path": path}]}
    assert api.admin.put(f"{guarded.path}/policy", json=policy).status_code == expected_status


def test_a_policy_stored_with_a_back_reference_opens_and_fails_closed(api, guarded, make_policy):
    document = guarded.put_policy() | make_policy(r"(a) \1")
    api.execute_sql(
        "insert into aether.policies select id, 2, %s, 'release' from aether.workflows where tenant_id = %s",
        json.dumps(document),
        guarded.tenant,
    )
    assert api.get(f"{guarded.path}/policy")["argument_conditions"] == document["argument_conditions"]
    assert len(api.get(f"{guarded.path}/rules")["items"]) == 1
    assert guarded.check_action("pay", {"to": "a a"})["verdict"] == "block"
    assert guarded.check_action("look")["verdict"] == "pass"
    assert guarded.put_policy(**make_policy("a a"))["version"] == 3
