"""The MLflow UI and the reports in headless Chromium. Screenshots land in each test's temporary folder."""

import http.client
import json
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
from helpers import FEDRAY, QUICK, alive, background, cli, free_port, train, wait_for
from playwright.sync_api import sync_playwright

import fedray


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )
        yield browser.new_page(viewport={"width": 1800, "height": 1000})
        browser.close()


def test_every_kind_of_report_opens_without_an_error_or_a_request(page):
    base = {**QUICK, "model": "mlp"}
    for clients in (10, 1000):
        settings = {"clients": clients, "clients_per_round": min(clients, 50), "schedule": "quorum"}
        train({**base, **settings, "tracking.report": True, "output": f"run-{clients}"})
    with pytest.raises(fedray.RunError):
        train({**base, "local.lr": 1e12, "output": "failed"})
    cli("report", "failed")
    cli("plan", "schedule=fedbuff", "--report", "plan/report.html")
    methods = {"<script>x()</script>": {}, "$a_$": {"server": "adam"}}
    fedray.compare({"output": "comparison", "base": base, "methods": methods, "seeds": [0, 1]})
    space = {"local.epochs": {"low": 1, "high": 3}}
    objectives = ["val_auc", "sim_seconds"]
    fedray.tune({"output": "study", "base": base, "space": space, "trials": 5, "objectives": objectives})

    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    reports = sorted(Path().absolute().glob("*/report.html"))
    for report in reports:
        page.goto(report.as_uri())
        page.screenshot(path=f"{report.parent.name}.png", full_page=True)
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert widths and all(widths)
        assert page.locator("#answer p").first.inner_text().endswith(".")
        assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
    assert len(reports) == 6 and not problems
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri() for report in reports]


def test_the_ui_opens_on_runs_that_explain_themselves_and_compares_them(page):
    tracked = {"model": "mlp", "tracking.enabled": True, "tracking.model": False}
    with fedray.warm():
        runs = [train({**tracked, "algorithm": kind, "output": f"with-{kind}"}) for kind in ("fedavg", "feddyn")]
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    with background([*FEDRAY, "ui", "--port", port]) as ui:
        wait_for(lambda: address in Path("background.log").read_text())
        page.set_default_timeout(60_000)
        page.goto(address)
        page.get_by_text("feddyn trains mlp on digits").wait_for()
        for column in ("test_accuracy", "algorithm.kind"):
            page.get_by_role("columnheader", name=column).first.wait_for()
        page.screenshot(path="table.png")
        page.get_by_role("link", name="with-feddyn").click()
        page.get_by_text("Its test accuracy is").wait_for()
        assert page.get_by_text("Evaluation runs").count() == 0  # That is in the menu of the view for traces.

        ids = json.dumps([run["mlflow_run_id"] for run in runs], separators=(",", ":"))
        query = urlencode({"runs": ids, "experiments": '["1"]'})
        page.goto(f"{address}/#/compare-runs?{query}")
        page.get_by_text("Comparing 2 Runs").first.wait_for()
        page.get_by_role("row").filter(has_text="algorithm.kind").filter(has_text="feddyn").wait_for()
        page.screenshot(path="compare.png", full_page=True)

        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/", headers={"Host": "elsewhere.invalid"})
        assert connection.getresponse().status == 403
        tree = ui.children(recursive=True)
        ui.terminate()
        assert ui.wait(20) == 0
        wait_for(lambda: not alive(tree), 5)
    assert len(Path("background.log").read_text().splitlines()) == 1
