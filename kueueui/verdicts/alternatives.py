"""Changes that would start a job sooner, simulated on demand from the stored verdicts."""

from functools import partial

from kueueui.records.estimate import Sooner
from kueueui.records.job_diagnosis import JobDiagnosis
from kueueui.simulation.check.sandbox import Sandbox
from kueueui.simulation.estimates.simulated_jobs import can_be_estimated
from kueueui.verdicts.sandbox import SandboxRequest, build_estimator
from kueueui.verdicts.scope import Scope
from kueueui.verdicts.simulation_limits import acquire_simulation_slot
from kueueui.verdicts.simulation_pool import run_simulation


def list_start_alternatives(scope: Scope, diagnosis: JobDiagnosis) -> tuple[Sooner, ...]:
    """Raises SimulationRefused."""
    if not scope.can_see(diagnosis.namespace) or not can_be_estimated(diagnosis):
        return ()
    request = SandboxRequest(job_keys=[diagnosis.key], namespaces=[diagnosis.namespace])
    with acquire_simulation_slot(scope) as deadline:
        return run_simulation(partial(_find_alternatives, diagnosis), request, deadline)


def _find_alternatives(diagnosis: JobDiagnosis, sandbox: Sandbox) -> tuple[Sooner, ...]:
    sandbox.load_jobs([diagnosis])
    return build_estimator(sandbox).list_alternatives(diagnosis)
