"""The trainer config, which a pod reads from its ConfigMap and a local run reads from a file."""

from abc import abstractmethod
from typing import Annotated

from lorakeet.api.base import Record, stored_as
from lorakeet.api.class_limits import Limits
from lorakeet.api.job_class import Network, Timeouts
from lorakeet.api.operator_state import ExitLookup
from lorakeet.api.plan import Plan
from lorakeet.api.spec import Spec
from lorakeet.api.status import Pins
from lorakeet.protocol.sweep_context import SweepContext

DOCKER_CONFIG = ".dockerconfigjson"
SECRET_KEYS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_S3_ADDRESSING_STYLE",
    "AWS_S3_SSE_KMS_KEY_ID",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_TENANT_ID",
    "HF_TOKEN",
    DOCKER_CONFIG,
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
    "WANDB_API_KEY",
    "GRADER_API_KEY",
)
STOP_FOLDER = "/var/run/lorakeet"  # An emptyDir that no class can replace, so STOP_FILE is deleted with the pod.
STOP_FILE = f"{STOP_FOLDER}/stop"


class PodConfig(Record):
    """What any pod needs to reach storage."""

    namespace: str
    job_name: Annotated[str, stored_as("work")]
    """The name of this attempt, which on a cluster is the child Job's name."""
    output: str
    network: Network = Network()
    timeouts: Timeouts = Timeouts()
    limits: Limits | None = None
    """The FineTuneClass's limits, or None in a local run."""
    model_cache: str | None = None
    """The directory of the model cache."""
    mounts: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    """The mount directory of each PVC (`pvc://claim`), ConfigMap (`configmap://name`) and Secret (`secret://name`)."""
    local: bool = False
    """Whether this is a local run, which allows local paths and takes credentials from the environment."""

    @property
    @abstractmethod
    def default_secret(self) -> str | None: ...


class TrainerConfig(PodConfig):
    name: str
    spec: Spec
    sweep: SweepContext | None = None
    readable_prefixes: list[str] | None = None
    """The URI prefixes that a row's images must be under, or None for any. `limits` omits those of some schemes."""
    gpu_bytes: int | None = None
    run_id: str | None = None
    pins: Pins | None = None
    plan: Plan | None = None
    exit_lookup: Annotated[ExitLookup | None, stored_as("inquest")] = None

    @property
    def default_secret(self) -> str | None:
        return self.spec.credentials_secret
