"""Builds variants of a test cluster's kubeconfig, and asks the API server whom a client authenticates as."""

import json

import yaml

SELF_REVIEW_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def write_kubeconfig(cluster, directory, user=None, cluster_fields=None):
    """Write the admin's kubeconfig with the user entry `user`, and with `cluster_fields` added to its cluster."""
    content = yaml.safe_load(cluster.write_kubeconfig().read_text())
    content["clusters"][0]["cluster"] |= cluster_fields or {}
    if user:
        content["users"][0]["user"] = user
    (directory / "kubeconfig").write_text(json.dumps(content))
    return str(directory / "kubeconfig")


def fetch_user_info(client, **options):
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    return client.send_request("POST", SELF_REVIEW_PATH, body=review, **options)["status"]["userInfo"]
