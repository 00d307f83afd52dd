import json

from support.runs import make_run


def test_json_download_is_complete_and_has_no_server_url(api, tenant, open_as_role):
    payload = {"text": '</script><b>"é😀', "large_integer": 2**64 + 1, "rows": ["row " * 500] * 300}
    api.ingest_runs([make_run(tenant, 1, input_payload=payload)])
    tab = open_as_role("viewer", run_id="run-1", tab="details")
    requested_urls, downloads = [], []
    tab.page.on("request", lambda request: requested_urls.append(request.url))
    tab.page.on("download", lambda download: downloads.append(download))
    for _ in range(3):  # Rendering the button again must not add a second click listener.
        tab.page.get_by_text("Show JSON").click()
        tab.wait_for_render()
    with tab.page.expect_download():
        tab.click_button("Download")
    tab.wait_for_render()
    (download,) = downloads
    assert json.loads(download.path().read_text())["run"]["input_payload"] == payload
    assert (download.suggested_filename, download.url.partition(":")[0]) == ("aether.json", "blob")
    assert not [url for url in requested_urls if "/media/" in url and "/static/" not in url]


def test_csv_download_is_refused_after_the_key_is_revoked(api, tenant, create_tab):
    api.ingest_runs([make_run(tenant)])
    key, tab = api.create_key("viewer", tenant), create_tab()
    tab.sign_in(key, tenant_id=tenant, workflow_id="support", view="runs")
    with tab.page.expect_download() as download:
        tab.click_link("Download CSV")
    url = download.value.url
    assert tab.page.request.get(url).status == 200
    assert create_tab().page.request.get(url).status == 401
    api.admin.delete(f"/keys/{key[0]}").raise_for_status()
    assert tab.page.request.get(url).status == 401
