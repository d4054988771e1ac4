"""Creates the client from Django's settings or the environment, which the rest of this package does not depend on."""

import csv
import os

from django.conf import settings

from kueueui.cluster.client import Client, get_shared_client
from kueueui.cluster.users import ImpersonationOptions


def get_configured_client() -> Client:
    """Return the client for the cluster that this dashboard mirrors."""
    return get_shared_client(settings.KUEUEUI_KUBECONFIG, settings.KUEUEUI_CONTEXT, read_impersonation_variables())


def read_impersonation_variables() -> ImpersonationOptions:
    """Read the environment directly, because selecting the SQLite file needs a client before the settings load."""
    # The groups are one CSV row, since the name of an LDAP group contains commas.
    groups = next(csv.reader([os.environ.get("KUEUEUI_AS_GROUPS", "")], skipinitialspace=True))
    return ImpersonationOptions(os.environ.get("KUEUEUI_AS", ""), os.environ.get("KUEUEUI_AS_UID", ""), tuple(groups))
