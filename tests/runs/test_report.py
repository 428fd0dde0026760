import json
import re
import shutil
import sys

import pytest

from psstrategy.cli import main
from psstrategy.cli.report import fit_speedup_curves
from psstrategy.runs import Run
from psstrategy.runs.report import series
from tests.runs.factories import (
    EPOCH,
    create_recorder,
    make_event,
    make_poll,
    make_timing_window,
    write_external_log,
    write_training_run,
)

pytest.importorskip("plotly")

MARKUP = "</script><a href='x'>&amp;</a><img src=x onerror='document.title=1'>{{7*7}}"
RUN_NAME = '<b>&lt;"é'
NATIVE_CHART_TITLES = [
    "Loss by samples",
    "Loss by time",
    "Throughput",
    "Worker time by phase",
    "Staleness",
    "Speed-up",
    "Rows per server",
    "Memory per server",
    "Peak memory",
]


def write_report(tmp_path, *runs):
    output = tmp_path / "page.html"
    assert main(["report", *map(str, runs), "-o", str(output)]) == 0
    return output


def read_figures(path):
    return json.loads(re.search(r"const figures = (.*);\n", path.read_text())[1])


def test_chromium_draws_the_page_offline_and_names_stay_text(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    server = make_poll()["status"]["servers"][0] | {"tables": {MARKUP: {"rows": 3, "bytes": 9}}}
    test = write_training_run(
        tmp_path / RUN_NAME,
        workers=4,
        loss_factor=1.1,
        status={"servers": [server]},
        events=[make_event("joined"), make_event("worker_lost", EPOCH + 5, MARKUP)],
        metrics=[{"time": EPOCH, "rank": 0, "step": 9, "values": {MARKUP: 0.7}}],
    )
    path = write_report(tmp_path, write_training_run(tmp_path / "base"), test)

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        page = browser.new_page(offline=True)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())

        def get_texts(selector):
            return page.locator(selector).all_text_contents()

        assert (requests, errors) == ([path.as_uri()], [])
        assert get_texts("#charts h2") == [*NATIVE_CHART_TITLES, MARKUP]
        assert page.locator(".chart:has(.trace path)").count() == len(NATIVE_CHART_TITLES) + 1
        assert get_texts(".badge") == ["FAIL", "PASS", "PASS"]
        assert RUN_NAME in get_texts(".legendtext")
        assert MARKUP in get_texts(".ytitle")
        assert get_texts("#runs th")[-1] == MARKUP
        assert get_texts("#runs td:last-child") == ["", "0.7"]
        assert MARKUP in get_texts("#events td")
        assert MARKUP in get_texts("#tables td")
        assert page.locator("img, a[href], svg a").count() == 0
        assert page.title() == f"base, {RUN_NAME}: psstrategy report"


def test_a_job_that_is_starting_or_crashed_gets_a_page(tmp_path, capsys):
    create_recorder(tmp_path / "starting")
    assert main(["report", str(tmp_path / "starting")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'starting' / 'report.html'}\n"
    assert "No step has been recorded" in (tmp_path / "starting" / "report.html").read_text()

    crashed = write_training_run(tmp_path / "crashed", outcome=None)
    for file in [*crashed.glob("*.tsv"), *crashed.glob("*.jsonl")]:
        file.write_text(file.read_text() + "40")
    path = write_report(tmp_path, tmp_path / "starting", crashed)
    assert "crashed is still running or was killed" in path.read_text()
    assert len(read_figures(path)) == len(NATIVE_CHART_TITLES)


def test_external_logs_get_only_charts_with_data(tmp_path):
    base, test = (
        write_external_log(tmp_path / "a"),
        write_external_log(tmp_path / "b", [4, 3, 2, float("nan")]),
    )
    path = write_report(tmp_path, base, test)
    assert [figure["layout"]["yaxis"]["title"]["text"] for figure in read_figures(path)] == [
        "loss",
        "ms",
        "MB",
    ]
    assert "not finite, from step 4" in path.read_text()


def test_summary_shows_final_metrics_and_their_verdicts(tmp_path):
    def write_run(name, **values):
        entry = {"time": EPOCH, "rank": 0, "step": 9, "values": values}
        return write_training_run(tmp_path / name, samples=640, metrics=[entry])

    runs = write_run("base", auc=0.8125), write_run("test", auc=0.75, items=3)
    page = write_report(tmp_path, *runs, "--metric", "auc").read_text()
    header, *rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)[:3]
    assert re.findall(r">([^<]*)</th>", header)[-2:] == ["auc", "items"]
    cells = [re.findall(r">([^<]*)</td>", row)[-2:] for row in rows]
    assert cells == [["0.8125", ""], ["0.75", "3"]]
    assert "auc is 0.75 against 0.8125" in page


def test_downsampling_keeps_a_spike(tmp_path):
    losses = [1.0] * 5000
    losses[1234] = 9.0
    bands = series.compute_loss_bands(Run.load(write_external_log(tmp_path / "x", losses)))
    assert (len(bands), bands["high"].max()) == (series.MAX_POINTS, 9)


def test_the_speed_up_curve_goes_through_the_measured_points(tmp_path):
    def load_timed_run(workers):
        window = make_timing_window(0, workers) | {"transfer": 0.1 + 0.03 * workers, "wait": 0}
        transient_window = make_timing_window(0, workers + 1) | {"steps": 1, "samples": 32}
        return Run.load(
            write_training_run(
                tmp_path / str(workers), samples=64, timings=[window, transient_window]
            )
        )

    (curve,) = fit_speedup_curves([load_timed_run(workers) for workers in (1, 2, 4, 8)])
    expected = [count * 800 / (0.27 + 0.03 * count) for count in (1, 2, 4, 8)]
    assert curve.measured_throughput == pytest.approx(expected, rel=0.02)
    assert curve.predicted_throughput[[0, 1, 3, 7]] == pytest.approx(expected, rel=0.05)


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert main(["report", str(tmp_path)]) == 1
    assert "pip install 'psstrategy[report]'" in capsys.readouterr().err
