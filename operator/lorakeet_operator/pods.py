"""Pod templates: the class's, with ours laid over it."""

from contextlib import suppress
from typing import Any

from kubernetes.utils import parse_quantity

from lorakeet.api.fields import Json
from lorakeet.api.job_class import ClassSpec
from lorakeet.api.labels import CONTAINERS
from lorakeet.api.order import Order
from lorakeet.api.report import REPORT_PORT
from lorakeet_operator.volumes import Mount

ORDER_FILE = "order.json"
RENDEZVOUS_PORT = 29500
USER_ID = 65532

_ORDER_FOLDER = "/etc/lorakeet"
_SAVE_SECONDS = 120
_SCRATCH = "/scratch"
_LAST_WORD = "/dev/termination-log"
# The field that says which entries of two lists are the same one.
_LIST_KEYS = {
    "containers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ports": "name",
}


def overlay(under: Json, over: Json) -> Json:
    """`over` wins. Containers are merged by name; a variable, volume or mount is replaced whole."""
    merged = dict(under)
    for field, value in over.items():
        old = merged.get(field)
        if isinstance(old, dict) and isinstance(value, dict):
            value = overlay(old, value)
        elif field in _LIST_KEYS and _is_objects(old) and _is_objects(value):
            key = _LIST_KEYS[field]
            entries = {str(entry.get(key, id(entry))): entry for entry in merged[field]}
            for entry in value:
                name = str(entry.get(key, id(entry)))
                entries[name] = overlay(entries.get(name, {}), entry) if field == "containers" else entry
            value = list(entries.values())
        merged[field] = value
    return merged


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) for entry in value)


def _template(container: str, settings: Json, **pod: Any) -> Json:
    return {"spec": {"containers": [{"name": container} | settings], **pod}}


def _class_sets(theirs: Json, field: str) -> Any:
    return theirs["spec"].get(field) if isinstance(theirs.get("spec"), dict) else None


def _defaults(container: str, theirs: Json, requests: Json) -> Json:
    """What a class may replace."""
    # Under a random user id there is no home folder and no user name, and torch's caches need both.
    environment = {"HOME": _SCRATCH, "USER": "lorakeet", "HF_XET_CHUNK_CACHE_SIZE_BYTES": "0"}
    folders = {"scratch": _SCRATCH, "tmp": "/tmp", "shm": "/dev/shm"}
    settings = {
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "resources": {"requests": requests},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    security: Json = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    # The group makes a claim writable. OpenShift refuses a fixed one, so any securityContext in the class ends this.
    if _class_sets(theirs, "securityContext") is None:
        security |= {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    # A container's own /dev/shm is 64 MB, which NCCL overruns.
    volumes = [{"name": name, "emptyDir": {"medium": "Memory"} if name == "shm" else {}} for name in folders]
    pod = {"securityContext": security, "volumes": volumes, "enableServiceLinks": False}
    return _template(container, settings, terminationGracePeriodSeconds=_SAVE_SECONDS, **pod)


def _essentials(container: str, image: str, order: Order, mounts: list[Mount], arguments: list[str]) -> Json:
    """What a class may not."""
    command, *options = arguments
    settings = {
        "image": image,
        "command": ["python", "-m", "lorakeet_trainer"],
        "args": [
            command,
            f"{_ORDER_FOLDER}/{ORDER_FILE}",
            f"--scratch={_SCRATCH}",
            f"--last-word={_LAST_WORD}",
            *options,
        ],
        "terminationMessagePath": _LAST_WORD,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "order", "mountPath": _ORDER_FOLDER, "readOnly": True},
            *(
                {"name": f"lorakeet-{number}", "mountPath": mount.path, "readOnly": not mount.writable}
                for number, mount in enumerate(mounts)
            ),
        ],
    }
    volumes = [
        {"name": "order", "configMap": {"name": order.work}},
        *({"name": f"lorakeet-{number}"} | mount.source() for number, mount in enumerate(mounts)),
    ]
    return _template(container, settings, volumes=volumes, restartPolicy="Never", automountServiceAccountToken=False)


def preflight_pod(order: Order, job_class: ClassSpec, mounts: list[Mount]) -> Json:
    name, theirs = CONTAINERS["preflight"], job_class.preflight.pod_template
    image = job_class.preflight.image or job_class.trainer.image
    pod = overlay(_defaults(name, theirs, {"cpu": "250m", "memory": "1Gi"}), theirs)
    return overlay(pod, _essentials(name, image, order, mounts, ["preflight"]))


def _planned_requests(order: Order, job_class: ClassSpec) -> Json:
    """Within the class's limits, since a container may not request more than its limit."""
    assert order.plan is not None
    name, plan, limits = CONTAINERS["train"], order.plan, job_class.limits
    container = overlay(job_class.trainer.pod_template, _template(name, {}))["spec"]["containers"]
    resources = next(each for each in container if each.get("name") == name).get("resources")

    def least(resource: str, planned: float, most: float | str | None) -> float:
        amounts = [planned, most]
        with suppress(AttributeError, KeyError, TypeError, ValueError):  # The API server judges a malformed template.
            amounts.append(float(parse_quantity(resources["limits"][resource])))
        return min(float(parse_quantity(each)) for each in amounts if each)

    cores = least("cpu", plan.cores or 0.5, limits.max_cpu_per_node)
    memory = least(
        "memory", plan.host_memory_bytes or order.spec.resources.ranks_per_node << 30, limits.max_memory_per_node
    )
    return {"cpu": f"{int(1000 * cores)}m", "memory": f"{int(memory) >> 20}Mi"}


def training_pod(order: Order, job_class: ClassSpec, mounts: list[Mount]) -> Json:
    assert order.plan is not None
    name, theirs, resources = CONTAINERS["train"], job_class.trainer.pod_template, order.spec.resources
    requests = _planned_requests(order, job_class)
    volumes = _class_sets(theirs, "volumes")
    if not (_is_objects(volumes) and any(volume.get("name") == "scratch" for volume in volumes)):
        requests["ephemeral-storage"] = f"{order.plan.scratch_bytes // 2**20 + 1}Mi"
    pod = overlay(_defaults(name, theirs, requests), theirs)

    arguments = [
        "train",
        f"--nnodes={resources.nodes}",
        f"--nproc-per-node={resources.ranks_per_node}",
        f"--report-port={REPORT_PORT}",
    ]
    if resources.nodes > 1:
        arguments += [f"--master-addr={order.work}-0.{order.work}", f"--master-port={RENDEZVOUS_PORT}"]
    pod = overlay(pod, _essentials(name, job_class.trainer.image, order, mounts, arguments))

    asked = {
        job_class.gpu.resource_name: resources.gpus,
        "cpu": resources.cpu_per_node,
        "memory": resources.memory_per_node,
    }
    amounts = {resource: str(amount) for resource, amount in asked.items() if amount}
    settings = {
        "resources": {"requests": amounts, "limits": amounts},
        "ports": [{"name": "report", "containerPort": REPORT_PORT}],
    }
    priority = {"priorityClassName": order.spec.priority_class_name} if order.spec.priority_class_name else {}
    return overlay(pod, _template(name, settings, subdomain=order.work, **priority))
