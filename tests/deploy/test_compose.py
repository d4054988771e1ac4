"""With no container engine, the compose file's commands run as processes, in the environment that it gives them."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.harness import (
    OPERATOR_TOKEN,
    ROOT,
    Process,
    build_product_environment,
    find_free_port,
    find_program,
    wait_until,
)
from tests.harness.dashboard import SCRIPTS_DIRECTORY, HttpClient
from tests.harness.environment import SECRET_KEY

DOT_ENV = f"POSTGRES_PASSWORD=password\nKUEUEUI_SECRET_KEY={SECRET_KEY}\nKUEUEUI_OPERATOR_TOKEN={OPERATOR_TOKEN}\n"


def render_compose_config(directory, dot_env):
    shutil.copy(ROOT / "docker-compose.yml", directory)
    (directory / ".env").write_text(dot_env)
    command = [find_program("docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, cwd=directory, env={"HOME": directory}, capture_output=True, text=True)


def run_command(command, environment):
    return subprocess.run(command, env=environment, cwd=environment["HOME"], capture_output=True, text=True)


def build_service_environment(service, home):
    path = f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    return build_product_environment(
        home, {"PATH": path, "KUEUEUI_OPERATOR_TOKEN": None} | service.get("environment", {})
    )


def test_compose_file_requires_secrets(tmp_path):
    result = render_compose_config(tmp_path, "POSTGRES_PASSWORD=password\n")
    assert result.returncode != 0
    assert "KUEUEUI_SECRET_KEY" in result.stderr


def test_service_commands_pass_their_health_checks(tmp_path, recorded_cluster, postgresql, redis_server):
    user, port = recorded_cluster.create_user(), find_free_port()
    recorded_cluster.bind_shipped_roles(user, "read")
    configured = render_compose_config(tmp_path, DOT_ENV + "KUEUEUI_EVENTS=false\n")
    assert (configured.returncode, configured.stderr) == (0, "")
    text = configured.stdout
    [mount] = json.loads(text)["services"]["web"]["volumes"]
    for container_value, local_value in {
        '"/tmp/': f'"{tmp_path}/',
        mount["target"]: str(recorded_cluster.write_kubeconfig(user)),
        "postgres://kueueui:password@postgres:5432/kueueui": postgresql.create_database(),
        "redis://redis:6379/0": redis_server.url,
        '"0.0.0.0"': '"127.0.0.1"',
        ":8000/": f":{port}/",
        '"8000"': f'"{port}"',
        '"5432"': f'"{postgresql.port}"',
        '"6379"': f'"{redis_server.port}"',
        "$$": "$",
    }.items():
        assert container_value in text
        text = text.replace(container_value, local_value)
    services = json.loads(text)["services"]
    environments = {name: build_service_environment(service, tmp_path) for name, service in services.items()}

    migrated = run_command(services["migrate"]["command"], environments["migrate"])
    assert migrated.returncode == 0, migrated.stderr
    with ExitStack() as stack:
        for name in ("web", "worker", "beat"):
            log = tmp_path / f"{name}.log"
            stack.enter_context(Process(services[name]["command"], log, env=environments[name], cwd=tmp_path))
        wait_until(lambda: HttpClient(port).get("/readyz").ok, 120, (OSError,))
        response = HttpClient(port).get("/api/v1/jobs?cause=workload-priority-class-missing")
        assert {job["state"] for job in response.json()["results"]} == {"blocked"}
        for name in services.keys() - {"migrate"}:
            form, *check = services[name]["healthcheck"]["test"]
            check_result = run_command(["sh", "-c", *check] if form == "CMD-SHELL" else check, environments[name])
            assert check_result.returncode == 0, (name, check_result)


@pytest.fixture
def production(tmp_path):
    configured = render_compose_config(tmp_path, DOT_ENV + "KUEUEUI_PUBLIC_URL=https://kueueui.example.org\n")
    closed_address = f"127.0.0.1:{find_free_port()}"
    unreachable = {
        "DATABASE_URL": f"postgres://kueueui@{closed_address}/kueueui",
        "REDIS_URL": f"redis://{closed_address}/0",
    }
    return build_service_environment(json.loads(configured.stdout)["services"]["web"], tmp_path) | unreachable


def test_tls_settings_pass_django_deployment_checks(production):
    check_result = run_command(
        ["django-admin", "check", "--deploy", "--fail-level=WARNING", "--settings=kueueui.settings"], production
    )
    assert check_result.returncode == 0, check_result.stderr


def test_serve_exits_without_secret_key(production, recorded_cluster):
    overrides = {"KUEUEUI_SECRET_KEY": "", "KUBECONFIG": recorded_cluster.write_kubeconfig()}
    result = run_command(["kueueui", "serve", "--port", str(find_free_port())], production | overrides)
    assert result.returncode != 0
    assert "KUEUEUI_SECRET_KEY" in result.stderr
    assert "Traceback" not in result.stderr
