import httpx
from playwright.sync_api import expect

from support.deployment import ADMIN
from support.runs import make_run


def sign_in(client, password=ADMIN[1]):
    return client.post("/ui/sign-in", data={"username": "admin", "password": password})


def test_failed_sign_ins_from_unknown_device_do_not_rate_limit_known_device(create_api, create_dashboard):
    api = create_api()
    url = create_dashboard(api.url)
    with (
        httpx.Client(base_url=url, timeout=90) as known_device,
        httpx.Client(base_url=url, timeout=90) as unknown_device,
    ):
        sign_in(known_device)
        known_device.post("/ui/sign-out")
        api.execute_sql("update aether.rate_counters set minute = now() + interval '1 hour'")
        assert [sign_in(unknown_device, "guess").status_code for _ in range(21)] == [401] * 20 + [429]
        assert (sign_in(unknown_device).status_code, sign_in(known_device).status_code) == (429, 303)


def test_api_url_without_scheme_is_reported_on_sign_in(create_dashboard):
    with httpx.Client(base_url=create_dashboard("aether.example"), timeout=90) as client:
        response = sign_in(client)
    assert (response.status_code, "AETHER_API_URL must be a URL" in response.text) == (503, True)


def test_wrong_password_and_agent_key_create_no_session(api, dashboard_url):
    for (username, password), status, expected_message in (
        (("nobody", "guess"), 401, "wrong username or password"),
        (api.create_key("agent"), 403, "cannot read them"),
    ):
        response = httpx.post(
            f"{dashboard_url}/ui/sign-in", data={"username": username, "password": password}, timeout=90
        )
        assert (response.status_code, expected_message in response.text, dict(response.cookies)) == (
            status,
            True,
            {},
        )


def test_deep_link_survives_sign_in_and_reload_and_sign_out_ends_session(api, tenant, create_tab):
    ids = {"tenant_id": tenant, "workflow_id": "a/b c%20", "run_id": "再试 #1?&x=/"}
    api.ingest_runs([make_run(**ids)])
    key, tab, request_urls = api.create_key("viewer", tenant), create_tab(), []
    tab.page.on("request", lambda request: request_urls.append(request.url))
    tab.sign_in(key, **ids)
    tab.page.reload()
    tab.assert_text_visible(ids["run_id"], "lookup")
    (cookie,) = [cookie for cookie in tab.page.context.cookies() if cookie["name"] == "aether_session"]
    assert cookie["httpOnly"]
    assert not [url for url in request_urls if key[1] in url or cookie["value"] in url]
    tab.click_button("Sign out")
    expect(tab.page.get_by_label("Password")).to_be_visible()
    assert (
        httpx.get(f"{api.url}/me", headers={"Authorization": f"Bearer {cookie['value']}"}).status_code == 401
    )
