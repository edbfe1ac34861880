"""The alert rules and the dashboard, against promtool, Grafana's schema and a real Prometheus."""

import json
import math
import re
import shutil
import time
from pathlib import Path
from typing import Any, Union, get_args, get_origin, get_type_hints

import pytest
import yaml
from pydantic import ConfigDict, ValidationError, create_model
from pydantic.alias_generators import to_camel

from harness.serving import client_for, translate, wait_for
from tests.deployment.test_deployment import (
    ROOT,
    SECRETS,
    Deployment,
    free_port,
    program,
    run,
    services,
)

PROMETHEUS, GRAFANA = ROOT / "docker" / "prometheus", ROOT / "docker" / "grafana"
DASHBOARD = (GRAFANA / "dashboards" / "hopmix.json").read_text()
PANELS = [panel for panel in json.loads(DASHBOARD)["panels"] if panel["type"] != "row"]
VARIABLES = json.loads(DASHBOARD)["templating"]["list"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def read_yaml(path):
    return yaml.safe_load(path.read_text())


ALERTS = read_yaml(PROMETHEUS / "alerts.yml")["groups"][0]["rules"]


def sdk(name):
    return pytest.importorskip(f"grafana_foundation_sdk.models.{name}")


def strict(hint, **swaps):
    """A class that Grafana generates from its schema, as a model that refuses anything else.

    The class's own `from_json` checks nothing. `swaps` types the fields that it leaves open.
    """
    if get_origin(hint) in (Union, list):
        return get_origin(hint)[tuple(strict(each, **swaps) for each in get_args(hint))]
    if not hasattr(hint, "from_json"):
        return hint
    fields = {
        name.removesuffix("_val"): (strict(swaps.get(name, kind), **swaps), None)
        for name, kind in get_type_hints(hint).items()
    }
    config = ConfigDict(extra="forbid", strict=True, alias_generator=to_camel)
    return create_model(hint.__name__, __config__=config, **fields)


@pytest.fixture(scope="module")
def check_schema():
    core, hints = sdk("dashboard"), get_type_hints(sdk("units")).values()
    open_fields = {
        "targets": list[sdk("prometheus").Dataquery],
        "unit": Union[tuple(hints)],  # noqa: UP007
    }
    whole = strict(core.Dashboard, panels=list[Any], annotations=None, snapshot=None)
    panels = {"row": strict(core.RowPanel, panels=list[None])}
    for kind in ("stat", "timeseries"):
        options, custom = sdk(kind).Options, getattr(sdk(kind), "FieldConfig", None)
        panels[kind] = strict(core.Panel, **open_fields, options=options, custom=custom)

    def check(text):
        for panel in whole.model_validate_json(text).panels:
            panels[panel["type"]].model_validate_json(json.dumps(panel))

    return check


def test_the_dashboard_fits_grafanas_schema(check_schema):
    check_schema(DASHBOARD)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"graphTooltip"', '"graphToolTip"'),
        ('"includeAll"', '"include_all"'),
        ('"legendFormat"', '"legend"'),
        ('"reduceOptions"', '"reduce"'),
        ('"w": 8', '"w": "8"'),
        ('"mode": "multi"', '"mode": "many"'),
        ('"unit": "s"', '"unit": "seconds"'),
    ],
)
def test_the_schema_check_finds_mistakes(check_schema, right, wrong):
    with pytest.raises(ValidationError):
        check_schema(DASHBOARD.replace(right, wrong, 1))


def test_panels_do_not_overlap():
    panels = json.loads(DASHBOARD)["panels"]
    cells = [
        (box["x"] + x, box["y"] + y)
        for box in (panel["gridPos"] for panel in panels)
        for x in range(box["w"])
        for y in range(box["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(cells)[0] == 23
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_grafana_is_led_to_the_dashboard_and_to_prometheus():
    (source,) = read_yaml(GRAFANA / "datasources" / "prometheus.yml")["datasources"]
    (provider,) = read_yaml(GRAFANA / "dashboards" / "provider.yml")["providers"]
    found = services()
    mounts = {mount["target"]: Path(mount["source"]) for mount in found["grafana"]["volumes"]}
    home = Path(found["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert provider["options"]["path"] == str(home.parent)
    assert (mounts[str(home.parent)] / home.name).read_text() == DASHBOARD
    assert {each["datasource"]["uid"] for each in PANELS + VARIABLES} == {source["uid"]}
    host, port = source["url"].removeprefix("http://").split(":")
    assert f"--web.listen-address=0.0.0.0:{port}" in found[host]["command"]
    scraping = read_yaml(PROMETHEUS / "prometheus.yml")["global"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]


def test_no_query_adds_up_api_processes():
    for query in QUERIES + [alert["expr"] for alert in ALERTS]:
        joined = r"(max|min) without \(instance\) \(\s*(\w+\()?hopmix_\w+( / hopmix_\w+)?"
        assert "hopmix_" not in re.sub(joined, "", query)


def promtool(*words):
    result = run(program("promtool"), *words)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_is_seen_quiet_and_firing():
    promtool("check", "rules", PROMETHEUS / "alerts.yml")
    promtool("test", "rules", path := PROMETHEUS / "alerts.test.yml")
    seen = {
        (case["alertname"], "exp_alerts" in case)
        for test in read_yaml(path)["tests"]
        for case in test["alert_rule_test"]
    }
    assert seen == {(alert["alert"], firing) for alert in ALERTS for firing in (False, True)}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Prometheus scrapes both API processes, as an operator's own might."""
    binary, _ = program("prometheus"), program("wget")
    with Deployment(root := tmp_path_factory.mktemp("monitoring")) as deployment:
        deployment.start_all(workers=1)
        (secret,) = deployment.services["prometheus"]["secrets"]
        (root / "key").write_text(SECRETS["HOPMIX_API_KEY"])
        swaps = {
            "9090": (port := free_port()),
            "/etc/prometheus/prometheus.yml": str(config := root / "config" / "prometheus.yml"),
            secret["target"]: str(root / "key"),
            "api:8000": '", "'.join(api.url.removeprefix("http://") for api in deployment.apis),
        }
        prometheus = deployment.container("prometheus", swaps)
        shutil.copytree(PROMETHEUS, config.parent)
        config.write_text(prometheus.local(config.read_text()))
        promtool("check", "config", config)

        assert not prometheus.healthy()
        deployment.start(prometheus, binary).running.printed("Server is (ready)")
        wait_for(prometheus.healthy)
        deployment.prometheus = deployment.enter_context(client_for(f"http://127.0.0.1:{port}"))
        deployment.wait_for_workers()
        yield deployment


def ask(deployment, path, **parameters):
    response = deployment.prometheus.get(f"/api/v1/{path}", params=parameters)
    assert response.status_code == 200, response.text
    return response.json()["data"]


def drawn(deployment, query, **chosen):
    """The series with a real value that Grafana would get for `query`."""
    values = {each["name"]: each["allValue"] for each in VARIABLES} | {"__rate_interval": "1m"}
    query = re.sub(r"\$(\w+)", lambda match: (values | chosen)[match[1]], query)
    now = time.time()
    found = ask(deployment, "query_range", query=query, start=now - 60, end=now, step=5)["result"]
    return [each for each in found if any(math.isfinite(float(v)) for _, v in each["values"])]


@pytest.fixture(scope="module")
def loaded(deployment, cat):
    """After requests to both routes, for as long as three scrapes of each API take."""
    depth, (one, other) = (ROOT / "app/static/room-depth.png").read_bytes(), deployment.apis

    def scraped_under_load():
        translate(one.http, cat, hops=2)
        translate(other.http, cat, model="toy")
        assert other.http.post("/zero-pair/depth-to-seg", content=depth).status_code == 200
        assert one.http.post("/translate", content=b"no image").status_code == 415
        time.sleep(1)
        query = 'count_over_time(hopmix_hop_seconds_count{model="indoor"}[5m]) >= 3'
        return len(ask(deployment, "query", query=query)["result"]) == 2

    wait_for(scraped_under_load)
    return deployment


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_panel_has_data(loaded, panel):
    for target in panel["targets"]:
        series = drawn(loaded, target["expr"])
        assert series, target["expr"]
        legend = re.findall(r"{{(\w+)}}", target["legendFormat"])
        lines = {tuple(each["metric"][label] for label in legend) for each in series}
        assert len(lines) == len(series)
        if legend == ["route", "model"]:
            assert {("translate", "cat2dog"), ("translate", "toy")} <= lines
            assert ("zero-pair", "indoor") in lines or "frame_gap" in target["expr"]
            assert len(drawn(loaded, target["expr"], model="toy")) == 1
            assert drawn(loaded, target["expr"], route="zero-pair", model="toy") == []


def test_the_variables_offer_the_routes_and_models(loaded):
    offered = {}
    for each in VARIABLES:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", each["query"]).groups()
        offered[each["name"]] = ask(loaded, f"label/{label}/values", **{"match[]": name})
    assert offered == {
        "route": ["translate", "zero-pair"],
        "model": ["cat2dog", "horse2zebra", "indoor", "toy"],
    }


def test_alerts_read_real_metrics_and_are_quiet(loaded):
    served = ask(loaded, "label/__name__/values")
    for alert in ALERTS:
        assert {*re.findall(r"hopmix_\w+", alert["expr"])} <= {*served}
        if alert["alert"] != "HopmixSlow":  # which depends on the machine
            assert ask(loaded, "query", query=alert["expr"])["result"] == []
    (group,) = ask(loaded, "rules")["groups"]
    assert len(group["rules"]) == len(ALERTS)


def test_the_manual_describes_every_metric_and_alert(loaded):
    page = (ROOT / "docs" / "monitoring.md").read_text()
    metrics = re.findall(r"# TYPE hopmix_(\w+)", loaded.apis[0].http.get("/metrics").text)
    words = [*metrics, *(alert["alert"] for alert in ALERTS)]
    assert [word for word in words if f"`{word}`" not in page] == []
