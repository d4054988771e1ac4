"""Input that was damaged by copying it from a terminal or a web page."""

import json

import pytest
import yaml

from kueueui.cluster.files import InputError, read_manifests, read_snapshot
from tests.cluster.invalid_manifests import JOB

JOB_YAML = yaml.safe_dump(JOB)
LINE_COUNT = JOB_YAML.count("\n")
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
DESCRIBE_OUTPUT = (
    "Name:             train\nNamespace:        team\nLabels:           a=b\n                  c=d\nParallelism: 1\n"
)

CASES = {
    "bare prompt": (f"$ kubectl get job example -o yaml\n{JOB_YAML}", 1, "shell prompt"),
    "bash prompt": (f"ada@laptop:~/jobs$ cat job.yaml\n{JOB_YAML}", 1, "shell prompt"),
    "root prompt": (f"root@node:~# cat job.yaml\n{JOB_YAML}", 1, "shell prompt"),
    "bracketed prompt": (f"(venv) [ada@laptop jobs]$ cat job.yaml\n{JOB_YAML}", 1, "shell prompt"),
    "zsh prompt": (f"ada@laptop jobs % cat job.yaml\n{JOB_YAML}", 1, "shell prompt"),
    "PowerShell prompt": (f"PS C:\\Users\\ada> cat job.yaml\r\n{JOB_YAML}", 1, "shell prompt"),
    "trailing prompt": (f"{JOB_YAML}ada@laptop:~$ \n", LINE_COUNT + 1, "shell prompt"),
    "prompt before JSON": (f"$ kubectl get job -o json\n{json.dumps(JOB, indent=4)}", 1, "shell prompt"),
    "prompt after JSON": (f"{json.dumps(JOB)}\nada@laptop:~$ ", 2, "shell prompt"),
    "here document": (f"cat <<EOF | kubectl apply -f -\n{JOB_YAML}EOF\n", 1, "shell command"),
    "code fence": (f"```yaml\n{JOB_YAML}```\n", 1, "code fence"),
    "comment before JSON": (f"// exported today\n{json.dumps(JOB, indent=4)}", 1, "is a comment"),
    "describe": (f"\n{DESCRIBE_OUTPUT}", 2, "kubectl describe"),
    "table": ("NAME   STATUS\ntrain  Suspended\n", 1, "add `-o yaml`"),
    "no-break indentation": (JOB_YAML.replace("  labels", f"{NO_BREAK_SPACE * 2}labels", 1), 4, "no-break space"),
    "no-break space after key": (JOB_YAML.replace("kind: ", f"kind:{NO_BREAK_SPACE}"), 2, "no-break space"),
}


@pytest.mark.parametrize("case_name", CASES)
def test_error_names_cause_and_line(case_name, tmp_path):
    text, expected_line, expected_cause = CASES[case_name]
    (path := tmp_path / "input.yaml").write_bytes(text.encode())
    for read_input in (lambda: read_manifests(text.encode(), "input"), lambda: read_snapshot([path])):
        with pytest.raises(InputError) as raised:
            read_input()
        assert (raised.value.line, expected_cause in raised.value.cause) == (expected_line, True), raised.value


def test_no_break_space_in_block_scalar_or_value_is_text():
    script = (
        f"      - args:\n        - |\n          {NO_BREAK_SPACE}Note:{NO_BREAK_SPACE}a\n        - a{NO_BREAK_SPACE}b\n"
    )
    (job,) = read_manifests(JOB_YAML.replace("      - image", script + "        image").encode(), "input").records
    assert job.creation_errors == ()
