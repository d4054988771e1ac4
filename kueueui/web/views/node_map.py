"""The map of a flavor's nodes, for admins, and the domain that is closest to holding a waiting job."""

from collections.abc import Sequence
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render

from kueueui.accounts.permissions import get_scope, get_scope_for_namespace
from kueueui.simulation.capacity.node_map import Domain, MapNode
from kueueui.simulation.capacity.tables import format_level
from kueueui.verdicts.queries.jobs import decode_diagnosis
from kueueui.verdicts.queries.node_map import NodeMapReader, NodeUsage, find_flavor, list_flavors
from kueueui.verdicts.queries.verdicts import find_job
from kueueui.web.node_tiles import Tile, build_domain_query, build_tile, format_amounts
from kueueui.web.pagination import ParameterPage
from kueueui.web.polling import enable_polling

NODE_PAGE_SIZE = 32
OCCUPANT_PAGE_SIZE = 15


def _build_node_context(request: HttpRequest, reader: NodeMapReader, nodes: Sequence[MapNode]) -> dict[str, Any]:
    page = ParameterPage(request, "page", nodes, NODE_PAGE_SIZE)
    reader.load_occupants(node.load.node for node in page)
    rows = [
        (node, node.used_amount / 1000, node.allocatable_amount / 1000, reader.list_occupants([node.load.node]))
        for node in page
    ]
    return {"node_page": page, "node_rows": rows}


@enable_polling()
def show_node_map(request: HttpRequest, flavor_name: str) -> HttpResponse:
    scope = get_scope(request)
    if not scope.is_cluster_wide:
        raise PermissionDenied
    if not (flavor := find_flavor(flavor_name)):
        raise Http404
    reader = NodeMapReader(scope, flavor, NodeUsage())
    domain, ancestors = reader.build_root(), []
    for value in request.GET.getlist("domain"):
        if value not in domain.children:
            raise Http404
        ancestors.append((domain.path[-1] if domain.path else flavor.name, build_domain_query(domain.path)))
        domain = domain.children[value]
    level_names = [format_level(level) for level in reader.levels[len(domain.path) :]]
    sections = domain.children.values() if len(level_names) > 1 else [domain]
    context = {
        "flavor": flavor,
        "flavors": list_flavors(scope),
        "resource": reader.resource,
        "domain": domain,
        "ancestors": ancestors,
        "amounts": format_amounts(domain),
        "level_names": level_names,
        "sections": [
            (section, build_domain_query(section.path), format_amounts(section), _build_tiles(section))
            for section in sections
        ],
    }
    if not domain.children or len(domain.nodes) <= NODE_PAGE_SIZE:
        context |= _build_node_context(request, reader, domain.nodes)
    return render(request, "capacity/node_map.html", context)


def _build_tiles(domain: Domain) -> list[Tile]:
    return [build_tile(child) for child in domain.children.values() or [domain]]


@enable_polling()
def show_closest_domain(request: HttpRequest, namespace: str, kind: str, name: str) -> HttpResponse:
    scope = get_scope_for_namespace(request, namespace)
    if (row := find_job(scope, namespace, kind, name)) is None:
        raise Http404
    job = decode_diagnosis(row)
    groups = job.workload_request.groups if job.workload_request and job.phase != "finished" else ()
    flavor_names = dict.fromkeys(flavor for group in groups if group.placement for flavor in group.flavors)
    flavors, usage = map(find_flavor, flavor_names), NodeUsage()
    readers = [NodeMapReader(scope, flavor, usage) for flavor in flavors if flavor and flavor.topology]
    candidates = [(reader, closest) for reader in readers if (closest := reader.find_closest_domain(job))]
    context: dict[str, Any] = {"job": job, "is_cluster_wide": scope.is_cluster_wide}
    if candidates:
        reader, closest = max(candidates, key=lambda item: item[1].fitting_count / item[1].pod_count)
        domain = Domain(closest.path, reader.build_root(closest.node_names).nodes)
        occupants = reader.list_occupants([node.load.node for node in domain.nodes])
        context |= _build_node_context(request, reader, domain.nodes) | {
            "flavor": reader.flavor,
            "resource": reader.resource,
            "closest": closest,
            "level_name": format_level(closest.level),
            "map_query": build_domain_query(closest.path[: len(reader.levels)]),
            "tile": build_tile(domain),
            "occupant_page": ParameterPage(request, "jobs", occupants, OCCUPANT_PAGE_SIZE),
        }
    return render(request, "capacity/closest_domain.html", context)
