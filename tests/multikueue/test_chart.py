"""The chart's values for MultiKueue workers."""

from kueueui.worker_specs import parse_worker_specs
from tests.deploy.test_chart_platforms import render_pod_specs


def test_only_the_pods_that_run_steps_mount_the_workers_kubeconfigs(tmp_path):
    values = (
        '--set-json=multiKueueWorkers=[{"name":"east","secret":"a"},{"name":"eu.west","secret":"b","key":"config"}]'
    )
    for spec in render_pod_specs(tmp_path, values):
        [container] = spec["containers"]
        paths = parse_worker_specs(
            {item["name"]: item["value"] for item in container["env"]}["KUEUEUI_WORKERS"].split(",")
        )
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        secret_keys = {
            f"{mounts[volume['name']]}/{item['path']}": (volume["secret"]["secretName"], item["key"])
            for volume in spec["volumes"]
            for item in volume.get("secret", {}).get("items", ())
        }
        expected = {paths["east"]: ("a", "kubeconfig"), paths["eu.west"]: ("b", "config")}
        assert secret_keys == (expected if container["name"] == "worker" else {})
