"""Builds a child Job and its ConfigMap, Service and NetworkPolicy. Each is created once and never updated."""

from contextlib import suppress

from lorakeet.api.base import API_VERSION, Json
from lorakeet.api.class_limits import is_within
from lorakeet.api.job import FineTuneJob
from lorakeet.api.job_class import ClassSpec, Network
from lorakeet.api.labels import CONTAINERS, WORK_LABEL
from lorakeet.api.operator_state import ActiveJob
from lorakeet.api.plan import Plan
from lorakeet.api.spec import Spec
from lorakeet.api.spec_hardware import as_bytes, as_gibibytes
from lorakeet.api.status import Status
from lorakeet.api.uris import join_uri, parse_uri
from lorakeet.protocol.pod_status import STATUS_PORT
from lorakeet.protocol.sweep_context import SweepContext, sweep_context
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_operator.namespace_policy import NamespacePolicy, amounts
from lorakeet_operator.resources.kueue import QUEUE_LABEL, queue_labels
from lorakeet_operator.resources.metadata import child_metadata
from lorakeet_operator.resources.pod_template import CONFIG_FILE, RENDEZVOUS_PORT, overlay, preflight_pod, training_pod
from lorakeet_operator.resources.uri_mounts import cache_uri, needed_mounts, path_of
from lorakeet_operator.snapshot import Snapshot


def output_of(job: FineTuneJob, status: Status, job_class: ClassSpec) -> str | None:
    if status.pins:
        return status.pins.output
    return job.spec.output.uri or (job_class.output.uri if job_class.output else None)


def _network_policy(active_job: ActiveJob, readers: list[Json]) -> Json:
    """Allows ingress only between the Job's pods, whose ports have no authentication, and to the status port."""
    ranks = {"matchLabels": {WORK_LABEL: active_job.name}}
    # With no readers, omit the rule: an empty `from` would allow every peer.
    status_rule = [{"from": readers, "ports": [{"port": STATUS_PORT}]}] if readers else []
    ingress = [{"from": [{"podSelector": ranks}]}, *status_rule]
    return {"podSelector": ranks, "policyTypes": ["Ingress"], "ingress": ingress}


def _network_for(spec: Spec, output: str, network: Network) -> Network:
    """Returns only the settings that the job needs, because an older trainer image rejects the newer fields."""
    named = {grader.endpoint for grader in spec.effective_evaluation.graders or []}
    schemes = {
        parse_uri(str(uri)).scheme for uri in (output, spec.output.publish_uri, *(each.uri for each in spec.inputs))
    }
    return network.replace(
        graders={name: url for name, url in (network.graders or {}).items() if name in named} or None,
        gcs_endpoint=network.gcs_endpoint if "gs" in schemes else None,
        azure_endpoint=network.azure_endpoint if "az" in schemes else None,
        insecure_registries=network.insecure_registries if "oci" in schemes else None,
    )


def _sweep_context_for(job: FineTuneJob, output: str, job_class: ClassSpec) -> SweepContext | None:
    """Anyone can write the annotation, so the pod gets it only if the class lets it read the other trials' folders."""
    context, prefixes = sweep_context(job.metadata), job_class.limits.prefixes(writing=False)
    if context is None or prefixes is None:
        return context
    folders = [join_uri(output, job.metadata.namespace, trial.name) for trial in context.trials]
    return context if all(any(is_within(each, prefix) for prefix in prefixes) for each in folders) else None


def build_children(
    snapshot: Snapshot, status: Status, active_job: ActiveJob, job_class: ClassSpec, policy: NamespacePolicy
) -> list[Json]:
    """Returns the manifests in creation order. The Job is last, so that the others exist when its pods start."""
    job, readers = snapshot.job, snapshot.report_readers
    output, training = output_of(job, status, job_class), active_job.kind == "train"
    assert output is not None
    mounts, cache = needed_mounts(job.spec, output, job_class, training=training), cache_uri(job_class)
    secret = job.spec.credentials_secret or job_class.credentials_secret
    lookup = status.ledger.exit_lookup if status.ledger else None
    config = TrainerConfig(
        namespace=job.metadata.namespace,
        name=job.metadata.name,
        job_name=active_job.name,
        # An older trainer rejects maxQueuedSeconds too.
        spec=job.spec.replace(credentials_secret=secret, class_name=snapshot.class_name, max_queued_seconds=None),
        sweep=_sweep_context_for(job, output, job_class),
        output=output,
        network=_network_for(job.spec, output, job_class.network),
        timeouts=job_class.timeouts,
        limits=job_class.limits.for_pods(),
        readable_prefixes=job_class.limits.prefixes(writing=False),
        model_cache=cache and path_of(cache),
        gpu_bytes=as_bytes(job_class.gpu.memory) if job_class.gpu.memory else None,
        exit_lookup=lookup and lookup.replace(stop=None, terminations=[]),  # It may not know their reasons either.
        mounts={mount.uri: mount.path for mount in mounts},
        run_id=status.run_id,
        pins=status.pins,
        plan=status.plan if training else None,
    )
    labels = {**(job.metadata.labels or {}), **snapshot.namespace_labels}
    propagated = {key: labels[key] for key in job_class.propagate_labels if key in labels}
    common_metadata = overlay({"labels": propagated}, child_metadata(job.metadata, active_job))
    owner = {"apiVersion": API_VERSION, "kind": job.kind, "name": job.metadata.name, "uid": job.metadata.uid}
    metadata = common_metadata | {
        "name": active_job.name,
        "namespace": job.metadata.namespace,
        "ownerReferences": [owner | {"controller": True}],
    }

    def child(version: str, kind: str, **body: object) -> Json:
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    children = [child("v1", "ConfigMap", immutable=True, data={CONFIG_FILE: config.dump().decode()})]
    queue = queue_labels(job, job_class) if training else {}
    if training:
        template = training_pod(config, job_class, mounts, policy, queued=QUEUE_LABEL in queue)
    else:
        template = preflight_pod(config, job_class, mounts, policy)
    # Never restart a single pod: the other ranks would wait for it forever.
    job_spec: Json = {"backoffLimit": 0, "template": overlay(template, {"metadata": common_metadata})}
    if training:
        nodes = active_job.nodes
        job_spec |= {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
        # When a queue admits the Job again, new pods wait until the old ones have saved.
        job_spec["podReplacementPolicy"] = "Failed"
        service = {
            "clusterIP": "None",
            "selector": {WORK_LABEL: active_job.name},
            "publishNotReadyAddresses": True,  # Rank 0's name must resolve from the start.
            "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
        }
        if nodes > 1:
            children.append(child("v1", "Service", spec=service))
        if readers is not None:
            children.append(child("networking.k8s.io/v1", "NetworkPolicy", spec=_network_policy(active_job, readers)))
    if QUEUE_LABEL in queue:
        job_spec["suspend"] = True  # Kueue's webhook sets this too, but quotas should not depend on the webhook.
    return [*children, overlay(child("batch/v1", "Job", spec=job_spec), {"metadata": {"labels": queue}})]


def memory_warning(child_job: Json, plan: Plan | None) -> list[str]:
    planned = (plan and plan.host_memory_bytes) or 0
    with suppress(AttributeError, KeyError, StopIteration, TypeError, ValueError):  # No limit, or a malformed one.
        containers = child_job["spec"]["template"]["spec"]["containers"]
        trainer = next(each for each in containers if each["name"] == CONTAINERS["train"])
        if (limit := int(amounts(trainer["resources"]["limits"])["memory"])) < planned - 2**20:
            return [
                f"Each pod may need {as_gibibytes(planned)} of host memory, and is limited to {as_gibibytes(limit)}. "
                "If it runs out, raise the limit in the job, its class or its namespace, or use fewer ranks per node."
            ]
    return []
