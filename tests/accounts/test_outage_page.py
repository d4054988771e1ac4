"""The page that a user gets while the API server cannot review access."""

from kueueui.cluster.errors import ClusterError


def raise_outage(*_):
    raise ClusterError("Cannot reach the cluster.")


def test_outage_page_reloads_and_offers_sign_out_and_operator_token(db, client, settings, monkeypatch):
    client.post("/sign-in/", {"token": settings.KUEUEUI_OPERATOR_TOKEN})
    monkeypatch.setattr("kueueui.web.polling.get_scope", raise_outage)
    response = client.get("/status/")
    assert (response.status_code, response["Refresh"]) == (503, "5")
    assert 'action="/sign-out/"' in response.text
    assert 'href="/sign-in/?problem=outage&amp;next=%2Fstatus%2F"' in response.text
    assert 'name="token"' in client.get("/sign-in/?problem=outage&next=%2Fstatus%2F").text
    monkeypatch.undo()
    assert "Refresh" not in client.get("/status/")
