"""What is under test: a runtime, a folder of dumps or the user's code."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable

from parity.backends import BACKENDS
from parity.backends.base import Backend
from parity.core import cache
from parity.core.devices import cores
from parity.core.errors import InputError, UnsupportedError
from parity.core.progress import announce
from parity.core.results import Target
from parity.core.tensors import StageFunction, Tensors
from parity.execute.chain import Route
from parity.execute.executor import lanes_for
from parity.execute.network import EngineStage
from parity.execute.plan import TargetPlan
from parity.graph.model import Graph
from parity.graph.selection import suppression_in, without_choices
from parity.graph.session import threads_per_session
from parity.models.adapter import adapter_for
from parity.models.reference import Reference
from parity.models.source import ModelSource
from parity.stages.base import Pipeline


class Subject(ABC):
    """A target, open and ready to run."""

    concurrent = False
    """Several threads may run its stages at once."""

    def __init__(self, reference: Reference, plan: TargetPlan) -> None:
        self.reference, self.plan = reference, plan
        self.unsupported: dict[str, str] = {}
        """Why it cannot run a stage, which is then the reference's."""
        self._stages: dict[str, StageFunction] = {}

    @abstractmethod
    def stage(self, pipeline: Pipeline, name: str) -> StageFunction:
        """Raises `UnsupportedError` if it has no way to run this stage."""

    @abstractmethod
    def describe(self) -> Target:
        """A result that says what it is, and holds no check yet."""

    @property
    def stages(self) -> tuple[str, ...]:
        return self.plan.stages

    @property
    def key(self) -> str:
        """Changes whenever its results could. The user's program may have changed unseen."""
        return uuid.uuid4().hex

    def route(self, pipeline: Pipeline, stages: Iterable[str]) -> Route:
        """`pipeline`, with these stages its own."""
        own = {}
        for name in stages:
            try:
                if (key := repr(pipeline.stages.get(name, name))) not in self._stages:
                    self._stages[key] = self.stage(pipeline, name)
                function = self._stages[key]
                own[function.adapter.stage if isinstance(function, EngineStage) else name] = function
            except UnsupportedError as error:
                self.unsupported[name] = str(error)
        return Route(pipeline, own, self.concurrent or all(isinstance(one, EngineStage) for one in own.values()))

    def baseline(self, pipeline: Pipeline) -> Route:
        """The reference, as this subject's results are compared with it."""
        return Route(pipeline)

    def comparable(self, expected: Tensors, actual: Tensors) -> Tensors:
        """The reference network's whole outputs, as this subject's are compared with them value by value."""
        return expected


class RuntimeSubject(Subject):
    """A backend's engine and stages. A `graph` stands in for the job's own model."""

    def __init__(self, reference: Reference, plan: TargetPlan, graph: Graph | None = None) -> None:
        super().__init__(reference, plan)
        announce(f"building {plan.name}")
        self.backend: Backend = BACKENDS.load(plan.backend)(reference.case)
        first, artifact = reference.pipeline.before.name, reference.job.artifact  # Refuses another family's model.
        self.source = ModelSource(reference, graph)
        # The lanes share a session's threads, and each works too.
        self._threads, self._started = cores() - lanes_for(reference) + 1, False
        with threads_per_session(self._threads):
            self.engine = engine = self.backend.engine(self.source, plan.precision)
            what = str(artifact.path) if artifact and not graph else "the deployment"
            written = None if self.source.native_file else engine.graph
            self.adapter = adapter_for(reference, engine.inputs, engine.run, written, what)
        self.reference = reference.told(self.adapter.settings)
        self.network = EngineStage(engine, self.adapter, first)
        self.concurrent = self.network.concurrent

    @classmethod
    def of_file(cls, reference: Reference, plan: TargetPlan) -> "RuntimeSubject":
        """The whole deployment; or, if its NMS is a plugin that this runtime lacks, the network before that."""
        graph = reference.job.artifact.graph if reference.job.artifact else None
        node = suppression_in(graph) if graph else None
        if not graph or not node or not node.op_type.endswith("_TRT") or plan.backend == "tensorrt":
            return cls(reference, plan)
        subject = cls(reference, plan, without_choices(graph))
        subject.unsupported["nms"] = f"only TensorRT runs {node.op_type}; check it with --backend tensorrt"
        return subject

    def before_nms(self) -> "RuntimeSubject | None":
        """Its network alone, if its graph can be cut where every anchor still has its box and scores."""
        if (graph := self.source.deployed) is None:
            return None
        try:
            body = RuntimeSubject(self.reference, self.plan, without_choices(graph))
        except InputError:
            return None
        return body if body.adapter.stage == "engine" else None

    def start(self) -> None:
        """A runtime may set itself up on first use, which several threads must not do at once."""
        if not self._started:
            with threads_per_session(self._threads):
                self.network.run([self.reference.example])
            self._started = True

    def stage(self, pipeline: Pipeline, name: str) -> StageFunction:
        if name != "engine":
            return self.backend.stage(pipeline.stages[name])
        self.start()
        return self.network

    def baseline(self, pipeline: Pipeline) -> Route:
        return Route(pipeline, narrow=None if self.adapter.plain else self.adapter.comparable)

    def comparable(self, expected: Tensors, actual: Tensors) -> Tensors:
        return self.adapter.comparable(expected, actual)

    def describe(self) -> Target:
        return Target(
            name=self.plan.name,
            status="error",
            backend=self.plan.backend,
            precision=self.engine.precision,
            device=self.backend.describe(),
            emulated=self.engine.emulated,
            notes=[*filter(None, [self.adapter.description]), *self.engine.notes],
        )

    @property
    def digest(self) -> str:
        """Of the model that it runs."""
        if (artifact := self.reference.job.artifact) and self.source.native_file:
            return artifact.digest
        return self.engine.graph.digest if self.engine.graph else ""

    @property
    def key(self) -> str:
        options = getattr(self.reference.case, self.backend.name, None)
        return cache.digest(self.plan, self.backend.describe(), options, self.digest)
