import json

import pytest

from aether._serialization.redaction import STRUCTURAL_FIELDS
from aether.masking import MASKED, MASKED_NUMBER, mask_json

SECRET_NAMES = """
OPENAI_API_KEY_DEV password_plain STRIPE_KEY ssh_key sessionid service/role_key JSESSIONID PHPSESSID
dbPasswordProd passwordplain client-secret-old GITHUB_TOKEN_PROD accessTokenStaging apiKeyBackup ACME_KEY
stripeKey prod.credentials.blob MYSQL_PASS cvv card_cvc cvv2 ASP.NET_SessionId private_key_b64 token_prod
SLACK_TOKEN_US TOKEN_CORP db_pw GH_PAT STRIPE_SK seed_phrase card_pin cvv_number wifi_psk rootPass
smtp_pass_prod GH_TOKEN token
"""
CARD_NUMBERS = [
    *("4111111111111111", "4242 4242 4242 4242", "5555-5555-5555-4444", "3782 822463 10005"),
    *("4242.4242.4242.4242", "4242 - 4242 - 4242 - 4242", "3782 8224 6310 005"),
    *("6011111111111117", "2223003122003222", "3566002020360505", "6200000000000005", "30569309025904"),
]


def mask_value(value):
    return json.loads(mask_json(json.dumps([value]).encode()))[0]


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_secret_word_in_any_position_is_masked_in_every_container(name):
    def build_containers(value):
        return [
            {name: value},
            {"name": name, "value": value},
            json.dumps({name: value}),
            repr({name: value}),
            repr([{"name": name, "value": value}]),
            f"set {name}={value} now",
            f"env:\n- name: {name}\n  value: {value}\n- name: REGION\n  value: eu",
        ]

    assert list(map(mask_value, build_containers("hunter2"))) == build_containers(MASKED)


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("ALTER ROLE app WITH PASSWORD '%s' VALID UNTIL 'infinity'", "it''s a secret"),
        *(("ALTER USER app WITH ENCRYPTED PASSWORD '%s'", text) for text in ("hunter2", " a", ",a", ")a")),
        ("create role app password E'%s'", "hunter2"),
        ("OPTIONS (user 'app', password '%s')", "hunter2"),
        ("SELECT PASSWORD('%s')", "hunter2"),
        ("COPY t FROM 's3://a' SECRET_ACCESS_KEY '%s'", "hunter2"),
        ("- name: DB_PASSWORD # production\n  type: string\n  value: %s", "hunter2"),
        ("<name>db.password</name><value>%s</value>", "hunter2"),
        ("db:\n  password: %s\n  region: eu", "ab, correct horse"),
        ("FROM python\nENV DB_PASSWORD %s", "a-b!c"),
        ("aws configure set aws_secret_access_key %s", "a/b+c"),
        ("os.getenv('STRIPE_KEY', '%s')", "hunter2"),
        ("DB_PASSWORD ?= %s", "hunter2"),
        ("deploy --ssh-key %s", "hunter2"),
        ("- name: GH_TOKEN # production\n  value: %s", "hunter2"),
        ("<name>token</name><value>%s</value>", "hunter2"),
        ("ENV GH_TOKEN %s", "!hunter2"),
        ("redis-cli -h cache -a %s ping", "hunter2"),
        ("docker login -u app -p %s", "hunter2"),
        ("requirepass %s", "hunter2"),
        ("machine example.com login app password %s", "hunter2"),
        ("create user app password $$%s$$;", "a b"),
        ("CREATE USER 'a'@'b' IDENTIFIED BY '%s';", "a b"),
        ("alter user 'a'@'b' identified with caching_sha2_password by '%s';", "a b"),
        ("SET PASSWORD FOR app = '%s';", "a b"),
        ("CREATE LOGIN app WITH PASSWORD = N'%s';", "a b"),
        ("Server=db;Password=%s;Database=app", "a b,c"),
        ("Password=%s;Server=db", "a b"),
        ("DB_PASSWORD=%s REGION=eu", "ab,c=d"),
        ("- value: %s\n  name: DB_PASSWORD", "hunter2"),
        ("Cookie(name='a', value='%s', domain='example.com', path='/')", "hunter2"),
        ("migrate --db-password %s", "hunter2"),
        ("Driver=x;PWD=%s;UID=app", "{a;b}"),
        ("app:%s@tcp(db:3306)/app", "a/b"),
        ("jdbc:oracle:thin:scott/%s@db:1521", "tiger"),
        ("mysql -u app -p%s app", "hunter2"),
        *(("postgres://app:%s@db/app?user=a@b", text) for text in ("a/b", "12/b", "a#b?c", "a@b/c", "a:'b")),
        ("smtp://ann@example.com:%s@mail.example.com", "a/b"),
        *(("DB_PASSWORD=%s\nREGION=eu", text) for text in ("ab,rest", "ab&rest", "ab'rest", "(ab,rest")),
        ("connect(password=%s, user=ann)", "ab,rest"),
        ("password: |\n  %s\nregion: eu", "line 1\n  line 2"),
        ("my CVV is %s.", "123"),
        ("<acme_key>%s</acme_key>", "Zq7Lm2Xw9Rt4Vb8Nc3Hd"),
        ("[{'name': 'a', 'value': '%s', 'httpOnly': True}]", "hunter2"),
        *(("pay with\n%s 12/29", number) for number in CARD_NUMBERS),
        ("card %s", "4222222222222"),
    ],
)
def test_only_the_secret_is_masked_in_text(template, secret):
    text, expected = template % secret, template % MASKED
    assert mask_value(text) == expected
    assert json.loads(mask_value(json.dumps({"text": text}))) == {"text": expected}
    assert mask_value(expected) == expected


@pytest.mark.parametrize(
    "cookie",
    [
        {"name": "sid"},
        {"name": "__Secure-1PSID"},
        {"name": "_shop_session"},
        {"name": "a", "httpOnly": True},
        {"name": "a", "domain": ".example.com", "path": "/"},
    ],
)
def test_cookie_value_is_masked(cookie):
    assert mask_value([cookie | {"value": "hunter2"}]) == [cookie | {"value": MASKED}]


def test_data_of_kubernetes_secret_is_masked():
    manifest = {"kind": "Secret", "metadata": {"name": "db"}}
    assert mask_value(manifest | {"data": {"url": "aHVudGVyMg=="}}) == manifest | {"data": {"url": MASKED}}


def test_numeric_card_fields_are_masked_and_keep_their_type():
    card = {"number": 4111111111111111, "cvv": 123, "exp_month": 12}
    masked = card | {"number": MASKED_NUMBER, "cvv": MASKED_NUMBER}
    assert (mask_value(card), mask_value(masked)) == (masked, masked)


@pytest.mark.parametrize(
    "value",
    [
        {"token": "USDC", "from_token": "stETH", "sellToken": "usdc", "token_in": "x", "token_b": "DAI"},
        {"token": "0x" + "a0B8" * 10},
        [{"token": "pepe"}, {"token": "BTC-USD"}, {"token": "DOGECOIN"}],
        "required = ('DB_PASSWORD', 'DB_HOST')",
        {"token": "Hello", "logprob": -0.1},
        'swap(token="USDC") and swap(token=WETH)',
        {"password_length": 12, "token_type": "bearer", "secret_name": "db", "api_key_id": "k1"},
        {"sort_key": "a", "CACHE_KEY": "a", "issue_key": "OPS-1", "color_key": "red", "monkey": "a"},
        {"session_id": "s1", "sessionId": "s1", "session.id": "s1", "passwordless_login": "on"},
        {"run_id": CARD_NUMBERS[0], "parent_step_id": CARD_NUMBERS[0], "orderId": int(CARD_NUMBERS[0])},
        "4111111111111112, 1111111111111117, 0.4111111111111111, a4111111111111111 and 4222222222222",
        "The order is identified by 'order_id'. Enter the 'password' 'twice'.",
        "http://localhost:3000/@ann and postgres://db:5432/app?user=a@b",
    ],
)
def test_value_that_resembles_a_secret_is_not_masked(value):
    assert mask_value(value) == value


@pytest.mark.parametrize("fields", [{"token": "Zq7Lm2Xw9"}, {"access_token": "USDC"}, {"password": "USDC"}])
def test_asset_exception_applies_only_to_symbols_under_ambiguous_names(fields):
    assert mask_value(fields) == dict.fromkeys(fields, MASKED)


def test_no_structural_field_is_a_secret_name():
    fields = dict.fromkeys(STRUCTURAL_FIELDS, "Zq7Lm2Xw9Rt4Vb8Nc3Hd")
    assert mask_value(fields | {"password": "a"}) == fields | {"password": MASKED}
