"""The chart's pods on OpenShift and with a private CA."""

import subprocess

import pytest
import yaml

from tests.harness import ROOT, find_program


def render_pod_specs(home, *flags):
    command = [
        find_program("helm"),
        "template",
        ROOT / "deploy/chart",
        "--set=worker.replicas=1,secret=kueueui",
        *flags,
    ]
    objects = filter(None, yaml.safe_load_all(subprocess.check_output(command, env={"HOME": home})))
    pod_specs = [item["spec"]["template"]["spec"] for item in objects if item["kind"] in ("Deployment", "Job")]
    assert len(pod_specs) == 4
    return pod_specs


@pytest.mark.parametrize(
    ("flags", "expected_id"),
    [
        ([], 10001),
        (["--api-versions=security.openshift.io/v1"], None),
        (["--set=openshift=true"], None),
        (["--set=openshift=false", "--api-versions=security.openshift.io/v1"], 10001),
    ],
)
def test_pods_have_no_fixed_user_or_group_on_openshift(tmp_path, flags, expected_id):
    for context in (spec["securityContext"] for spec in render_pod_specs(tmp_path, *flags)):
        assert context["runAsNonRoot"]
        assert (context.get("runAsUser"), context.get("fsGroup")) == (expected_id, expected_id)


def test_every_pod_mounts_and_trusts_the_ca_bundle(tmp_path):
    for spec in render_pod_specs(tmp_path, "--set=caBundle.configMap=company-ca,caBundle.key=bundle.pem"):
        [container] = spec["containers"]
        [volume] = (volume for volume in spec["volumes"] if "configMap" in volume)
        [mount] = (mount for mount in container["volumeMounts"] if mount["name"] == volume["name"])
        assert volume["configMap"] == {"name": "company-ca", "items": [{"key": "bundle.pem", "path": "ca.crt"}]}
        assert {"name": "SSL_CERT_FILE", "value": f"{mount['mountPath']}/ca.crt"} in container["env"]
    assert "SSL_CERT_FILE" not in str(render_pod_specs(tmp_path))
