"""The MLflow UI and the reports in headless Chromium. Screenshots land in each test's temporary folder."""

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
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()


def test_every_kind_of_report_opens_without_an_error_or_a_request(page):
    for clients in (10, 1000):
        settings = {"clients": clients, "clients_per_round": min(clients, 50), "schedule": "quorum", "rounds": 6}
        train({**settings, "tracking.report": True, "output": f"run-{clients}"})
    with pytest.raises(fedray.RunError):
        train({"model": "mlp", "local.lr": 1e12, "output": "failed"})
    cli("report", "failed")
    cli("plan", "schedule=fedbuff", "--report", "plan/report.html")
    fedray.compare(
        {
            "output": "comparison",
            "base": QUICK,
            "methods": {"<script>x()</script>": {}, "$a_$": {"server": "adam"}},
            "seeds": [0, 1],
        }
    )
    fedray.tune(
        {
            "output": "study",
            "base": QUICK,
            "space": {"local.epochs": {"low": 1, "high": 3}},
            "trials": 5,
            "objectives": ["val_auc", "sim_seconds"],
        }
    )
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


def test_the_ui_lists_and_compares_two_runs(page):
    with fedray.warm():
        runs = [
            train({"tracking.enabled": True, "tracking.model": False, "algorithm": kind, "output": kind})
            for kind in ("fedavg", "feddyn")
        ]
    port = free_port()
    with background([*FEDRAY, "ui", "--port", port]) as ui:
        wait_for(lambda: f"http://127.0.0.1:{port}" in Path("background.log").read_text())
        page.set_default_timeout(60_000)
        page.goto(f"http://127.0.0.1:{port}/#/experiments/1/runs")
        page.get_by_role("link", name="feddyn").wait_for()
        page.screenshot(path="table.png")
        query = urlencode({"runs": json.dumps([run["mlflow_run_id"] for run in runs]), "experiments": '["1"]'}).replace(
            "+", ""
        )
        page.goto(f"http://127.0.0.1:{port}/#/compare-runs?{query}")
        page.get_by_text("Comparing 2 Runs").first.wait_for()
        page.get_by_role("row").filter(has_text="algorithm.kind").filter(has_text="feddyn").wait_for()
        page.screenshot(path="compare.png", full_page=True)
        tree = ui.children(recursive=True)
        ui.terminate()
        assert ui.wait(20) == 0
        wait_for(lambda: not alive(tree), 5)
