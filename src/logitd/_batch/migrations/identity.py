"""Recognises the model of a run from release 0.2, whose identity held --dtype as it was typed."""

from importlib.metadata import version

from logitd._batch.runner import Runner, run_one
from logitd._batch.work import Outcome, Work
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol.errors import RequestError
from logitd._serving.catalog import digest, joint_identity
from logitd._serving.local import LocalService

_RELEASES = ("0.1.0", "0.2.0")
# A fingerprint names the arithmetic that ran, but is hashed with the version of this library.
_LLGUIDANCE = [f"1.{minor}.{patch}" for minor in range(9, 30) for patch in range(20)]


def is_same_model(saved: Json, runner: Runner) -> bool | None:
    """Whether it ran the same model and options. None if only its arithmetic is unknown."""
    verdict: bool | None = run_one(runner, _Recognition(saved)).detail
    return verdict


class _Recognition(Work):
    prompt, size, memory = b"", 0, 0

    def __init__(self, saved: Json) -> None:
        self._identity, self._fingerprint = saved.get("identity"), saved.get("system_fingerprint")

    def run(self, service: Service) -> Steps[Outcome]:
        yield from ()
        if isinstance(service, LocalService):
            return Outcome(b"", detail=self._ran_on(service))
        return Outcome(b"", detail=self._identity == service.identity)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return Outcome(b"", detail=False)

    def _ran_on(self, service: LocalService) -> bool | None:
        backend = service.backend
        for typed in None, "auto", backend.numerics.products:
            identities = service.sources.identities(typed)
            if joint_identity(identities) != self._identity:
                continue
            main = identities[service.model_name]
            if self._names(main, backend.name, backend.kernel_version):
                return True
            if any(self._names(main, "cpu", each) for each in ("cpu-1", "cpu-bfloat16-1")):
                return False
            # Torch's own version is in there too, so after an upgrade only the flags can tell.
            return (backend.name == "torch" and typed == backend.numerics.products) or None
        return False

    def _names(self, identity: str, backend: str, numerics: str) -> bool:
        return any(
            "fp_" + digest(identity, release, library, backend, numerics) == self._fingerprint
            for release in _RELEASES
            for library in (version("llguidance"), *_LLGUIDANCE)
        )
